{{- $own := list . "agent" .Release.Namespace }}
{{- $weights := include "llmgw.weightsDirectory" . }}
{{ include "llmgw.role" $own }}
---
apiVersion: apps/v1
kind: DaemonSet
{{ include "llmgw.metadata" $own }}
spec:
  updateStrategy: {rollingUpdate: {maxUnavailable: {{ .Values.agent.maxUnavailable }}}}
  selector: {matchLabels: {{ include "llmgw.selector" "agent" }}}
  template:
    {{- include "llmgw.pod" (list . "agent" .Values.agent) | nindent 4 }}
        # A pod's own /sys lacks the RDMA devices of the node's network.
        - {name: sys, hostPath: {path: /sys, type: Directory}}
        - {name: weights, hostPath: {path: {{ quote $weights }}, type: DirectoryOrCreate}}
        {{- range .Values.agent.extraVolumes }}
        - {{ toJson . }}
        {{- end }}
      {{- with .Values.agent.runtimeClassName }}
      runtimeClassName: {{ quote . }}
      {{- end }}
      initContainers:
        # The kubelet makes the directory for root, and fsGroup does not apply to a host path.
        - name: own-cache
          {{- $root := dict "runAsUser" 0 "runAsNonRoot" false "capabilities" (dict "drop" (list "ALL") "add" (list "CHOWN")) }}
          {{- mergeOverwrite (include "llmgw.container" . | fromYaml) (dict "securityContext" $root) | toYaml | nindent 10 }}
          args: [pod, own-cache, /weights, --user={{ dig "runAsUser" 65532 (.Values.agent.securityContext | default dict) | int }}]
          resources: {{ toJson .Values.agent.resources }}
          volumeMounts: [{name: weights, mountPath: /weights}]
      containers:
        - name: agent
          {{- $container := include "llmgw.container" . | fromYaml }}
          {{- set $container "securityContext" (.Values.agent.securityContext | default $container.securityContext) | toYaml | nindent 10 }}
          {{- include "llmgw.probes" . | nindent 10 }}
          args:
            - agent
            - --kubernetes
            - --config=/etc/llmgw/settings.yaml
            - --node-name=$(NODE_NAME)
            - --node-address=$(NODE_IP)
            - --controller={{ include "llmgw.controllerHost" . }}:7443
            - --admin-listen={{ .Values.listenAddress }}:9092
          env:
            - {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            - {name: NODE_IP, valueFrom: {fieldRef: {fieldPath: status.hostIP}}}
            # NVML for every card, without taking one from the device plugin.
            - {name: NVIDIA_VISIBLE_DEVICES, value: all}
            - {name: NVIDIA_DRIVER_CAPABILITIES, value: utility}
            {{- range .Values.agent.extraEnv }}
            - {{ toJson . }}
            {{- end }}
          ports: [{name: admin, containerPort: 9092}]
          resources: {{ toJson .Values.agent.resources }}
          volumeMounts:
            - {name: config, mountPath: /etc/llmgw, readOnly: true}
            - {name: sys, mountPath: /host/sys, readOnly: true}
            - {name: weights, mountPath: {{ quote $weights }}}
            {{- range .Values.agent.extraVolumeMounts }}
            - {{ toJson . }}
            {{- end }}
