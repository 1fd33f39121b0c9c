{{- if include "llmgw.runsRedis" . }}
{{- $own := list . "redis" .Release.Namespace }}
{{- $redis := .Values.redis }}
{{- $secret := include "llmgw.redisPasswordSecret" . }}
{{- if not $redis.passwordSecret }}
apiVersion: v1
kind: Secret
{{ include "llmgw.metadata" $own }}
data: {{ (lookup "v1" "Secret" .Release.Namespace $secret).data | default (dict "password" (randAlphaNum 48 | b64enc)) | toJson }}
{{- end }}
---
apiVersion: v1
kind: Service
{{ include "llmgw.metadata" $own }}
spec:
  selector: {{ include "llmgw.selector" "redis" }}
  ports: [{name: redis, port: 6379, targetPort: redis}]
---
apiVersion: apps/v1
kind: Deployment
{{ include "llmgw.metadata" $own }}
spec:
  replicas: 1
  # Two at once would each count a part of the traffic.
  strategy: {type: Recreate}
  selector: {matchLabels: {{ include "llmgw.selector" "redis" }}}
  template:
    metadata:
      labels: {{ include "llmgw.selector" "redis" }}
      annotations: {{ toJson $redis.podAnnotations }}
    spec:
      automountServiceAccountToken: false
      {{- include "llmgw.podDefaults" . | nindent 6 }}
      nodeSelector: {{ toJson $redis.nodeSelector }}
      tolerations: {{ toJson $redis.tolerations }}
      affinity: {{ toJson $redis.affinity }}
      priorityClassName: {{ quote $redis.priorityClassName }}
      containers:
        - name: redis
          image: {{ quote $redis.image }}
          securityContext: {allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: {drop: [ALL]}}
          # A Secret that was made from a file ends in a newline, which pickers leave out too.
          command: [sh, -c, 'exec redis-server --save "" --requirepass "$$(printf %s "$PASSWORD" | tr -d "\r\n")"']
          env: [{name: PASSWORD, valueFrom: {secretKeyRef: {name: {{ quote $secret }}, key: password}}}]
          ports: [{name: redis, containerPort: 6379}]
          readinessProbe: {tcpSocket: {port: redis}, periodSeconds: 2}
          resources: {{ toJson $redis.resources }}
{{- end }}
