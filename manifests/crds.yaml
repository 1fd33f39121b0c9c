---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: models.llmgw.dev
  annotations:
    helm.sh/resource-policy: keep
spec:
  group: llmgw.dev
  scope: Namespaced
  names:
    kind: Model
    singular: model
    plural: models
    shortNames:
    - llmmodel
    categories:
    - llmgw
  versions:
  - name: v1alpha1
    served: true
    storage: true
    subresources:
      status: {}
      scale:
        specReplicasPath: .spec.replicas
        statusReplicasPath: .status.replicas
        labelSelectorPath: .status.selector
    additionalPrinterColumns:
    - name: Served As
      type: string
      jsonPath: .status.servedName
    - name: Status
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].reason
    - name: Desired
      type: integer
      jsonPath: .status.desiredReplicas
    - name: Ready
      type: integer
      jsonPath: .status.readyReplicas
    - name: Up-to-date
      type: integer
      jsonPath: .status.updatedReplicas
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
    - name: Message
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].message
      priority: 1
    schema:
      openAPIV3Schema:
        description: A model that llmgw serves, and the ways in which it may run it.
        type: object
        properties:
          apiVersion:
            type: string
          kind:
            type: string
          metadata:
            type: object
          spec:
            type: object
            properties:
              servedName:
                type: string
                description: What clients send as `model`. The resource's name if left out.
                pattern: ^[!-~]{1,253}$
              aliases:
                type: array
                items:
                  type: string
                  pattern: ^[!-~]{1,253}$
                description: >-
                  Other names that clients may send. One `*` stands for any text, as in
                  `claude-*`.
              weightedAliases:
                type: array
                items:
                  type: object
                  properties:
                    name:
                      description: What clients send as `model`. It may have one `*`.
                      type: string
                      maxLength: 253
                    weight:
                      description: >-
                        This Model's share of the alias's traffic, relative to the sum of all the
                        weights for the name.
                      type: integer
                      minimum: 0
                  required:
                  - name
                  - weight
                description: >-
                  Aliases shared with other Models. Each Model gets conversations in proportion
                  to its weight.
              parameters:
                type: object
                properties:
                  defaults:
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                    description: Values for the fields that a request leaves out, such as `temperature`.
                  maximums:
                    type: object
                    additionalProperties:
                      type: number
                    description: >-
                      Upper limits for numeric request fields. A higher value is lowered to the
                      limit. `max_tokens` covers the output cap of every API.
                description: Default and maximum values for the fields of a request.
              fallbacks:
                type: array
                items:
                  type: string
                description: The models that answer when this one has no working replica, in order.
              routingProfile:
                type: string
                description: >-
                  The routing profile that picks a replica for a request. The setting
                  `routing.defaultProfile` if left out.
              delivery:
                type: string
                enum:
                - Direct
                - Relay
                description: >-
                  With `Relay` the picker calls the engine, and another replica continues a
                  stream whose engine dies. `Direct` if left out.
              prefixIndex:
                type: string
                enum:
                - Approximate
                - Precise
                description: >-
                  How pickers track cached prefixes. `Precise` uses the engines' own KV cache
                  events. `Approximate` if left out.
              adapters:
                type: array
                items:
                  description: A LoRA adapter.
                  type: object
                  properties:
                    name:
                      description: The adapter's name, which clients send as `model`.
                      type: string
                      maxLength: 253
                    source:
                      description: The adapter's directory, as the engines see it.
                      type: string
                      maxLength: 4096
                      pattern: ^/
                  required:
                  - name
                  - source
                description: LoRA adapters, each of which is served under its own name.
                maxItems: 256
              prefill:
                type: object
                properties:
                  model:
                    type: string
                    description: "The `metadata.name` of a Model with the same weights, whose profiles have `role: Prefill`."
                    maxLength: 253
                    pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                  minTokens:
                    type: integer
                    minimum: 0
                    description: >-
                      A prompt with fewer uncached tokens than this goes straight to decode. 1024 if
                      left out.
                required:
                - model
                description: "Has another Model prefill long prompts and transfer the KV cache to this Model's replicas with `role: Decode`."
              price:
                type: object
                properties:
                  input:
                    type: number
                    minimum: 0
                    description: >-
                      The price of a million prompt tokens. It and `output` are required, unless the
                      price has only `audioMinute`.
                  cachedInput:
                    type: number
                    minimum: 0
                    description: >-
                      The price of a million prompt tokens that the engine had cached. As `input` if
                      left out.
                  output:
                    type: number
                    minimum: 0
                    description: The price of a million output tokens, reasoning included.
                  audioMinute:
                    type: number
                    minimum: 0
                    description: >-
                      The price of a minute of audio that is transcribed or translated. As 3,000
                      tokens of input if left out.
                description: >-
                  What requests cost against budgets. 1 unit for a million tokens of any kind if
                  left out.
              tokensPerMediaPart:
                type: integer
                minimum: 0
                description: >-
                  The tokens assumed for an image or other media part until the engine reports
                  usage. 1,000 if left out.
                maximum: 1000000
              endpoints:
                type: array
                items:
                  type: object
                  properties:
                    url:
                      description: >-
                        The engine's URL, such as `http://10.0.0.5:8000` or
                        `https://gpu.example.com/llm/v1`.
                      type: string
                      maxLength: 2048
                      pattern: ^ *https?://
                    credential:
                      description: >-
                        A key of the setting `credentials`, which has the engine's API key or its
                        certificate authority.
                      type: string
                      maxLength: 63
                    model:
                      description: What the engine calls the model. The served name if left out.
                      type: string
                      maxLength: 253
                    engine:
                      description: The kind of engine. `vllm` if left out.
                      type: string
                      enum:
                      - vllm
                      - sglang
                      - llamacpp
                      - sim
                    name:
                      description: The endpoint's name in headers, logs and metrics. Its host and port if left out.
                      type: string
                      pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                    pool:
                      description: >-
                        The name of a group of endpoints that share a priority and fill up together.
                        `external` if left out.
                      type: string
                      pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                    maxConcurrency:
                      description: The sequences that the engine runs at once. Learned if left out.
                      type: integer
                      minimum: 1
                      maximum: 1000000
                    priority:
                      description: Endpoints with a higher priority get requests first. 100 if left out.
                      type: integer
                      minimum: 0
                    weight:
                      description: The endpoint's capacity relative to others. 100 if left out.
                      type: integer
                      minimum: 1
                      maximum: 100000
                    role:
                      description: >-
                        Whether the engine does prefill or decode, when a Model's `prefill` separates
                        them. Both if left out.
                      type: string
                      enum:
                      - Prefill
                      - Decode
                    fabric:
                      description: >-
                        The engine's network fabric. Prefill and decode endpoints are paired only on
                        the same fabric.
                      type: string
                      pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                    bootstrapPort:
                      description: >-
                        The port on which an SGLang prefill engine accepts decode engines. 8998 if left
                        out.
                      type: integer
                      minimum: 0
                      maximum: 65535
                  required:
                  - url
                description: Existing engines that llmgw routes to but does not run.
              providers:
                type: array
                items:
                  type: object
                  properties:
                    name:
                      description: The provider's name in the setting `providers`.
                      type: string
                      maxLength: 63
                    model:
                      description: What the provider calls the model.
                      type: string
                      maxLength: 253
                    maxConcurrency:
                      description: The most requests in flight at this provider. 256 if left out.
                      type: integer
                      minimum: 1
                      maximum: 1000000
                    priority:
                      description: >-
                        Backends with a higher priority get requests first. 10 if left out, which is
                        below the engines' 100.
                      type: integer
                      minimum: 0
                  required:
                  - name
                  - model
                description: Services outside the organisation, for the keys that have `allowExternal`.
                maxItems: 16
              source:
                type: string
                description: >-
                  The path of the weights as the engine sees it, or `hf://org/repo@revision` or
                  `s3://bucket/prefix` to have them downloaded.
                maxLength: 4096
              sourceSecret:
                type: string
                description: >-
                  A Secret with `HF_TOKEN`, or with `AWS_ACCESS_KEY_ID` and
                  `AWS_SECRET_ACCESS_KEY`, for the download.
                maxLength: 253
                pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
              scaling:
                type: object
                properties:
                  min:
                    type: integer
                    minimum: 0
                    description: >-
                      The fewest replicas to keep, whatever the load and other Models' priority. With
                      0, a request starts one. 1 if left out.
                    maximum: 10000
                  max:
                    type: integer
                    minimum: 1
                    description: The most replicas to run, over all profiles.
                    maximum: 10000
                  targetConcurrency:
                    type: integer
                    minimum: 1
                    description: |-
                      The concurrent sequences at which a replica counts as full, unless its profile has an applied benchmark. The
                      profile's `maxConcurrency` if left out, or else 32.
                    maximum: 1000000
                  targetUtilization:
                    type: number
                    description: >-
                      The share of the replicas' capacity to use. The rest is headroom for bursts and
                      growth. 0.9 if left out.
                    minimum: 0.05
                    maximum: 1
                  targetAttainment:
                    type: number
                    description: >-
                      The share of responses that should meet the `slo`. While fewer do, up to 50%
                      more replicas are kept. 0.97 if left out.
                    minimum: 0
                    maximum: 0.999
                  window:
                    type: string
                    description: The approximate period over which load is averaged. `1m` if left out.
                    pattern: ^ *([0-9]+(\.[0-9]+)? *[a-zµ]+ *)+$
                  scaleUpCooldown:
                    type: string
                    description: The least time from one scale-up to the next. `15s` if left out.
                    pattern: ^ *([0-9]+(\.[0-9]+)? *[a-zµ]+ *)+$
                  scaleDownCooldown:
                    type: string
                    description: How long a replica must be surplus before it is stopped. `10m` if left out.
                    pattern: ^ *([0-9]+(\.[0-9]+)? *[a-zµ]+ *)+$
                  idleTimeout:
                    type: string
                    description: >-
                      The time without a request after which only `min` replicas stay. As
                      `scaleDownCooldown` if left out.
                    pattern: ^ *([0-9]+(\.[0-9]+)? *[a-zµ]+ *)+$
                  holdTimeout:
                    type: string
                    description: "With `min: 0`, how long a request waits for the first replica. The setting `admission.holdTimeout` if left out, and at most that."
                    pattern: ^ *([0-9]+(\.[0-9]+)? *[a-zµ]+ *)+$
                required:
                - max
                x-kubernetes-validations:
                - rule: self.?min.orValue(1) <= self.max
                  fieldPath: .max
                  message: must be at least `min`
                description: Lets the number of replicas follow the load, in place of `replicas`.
              slo:
                type: object
                properties:
                  ttftP99:
                    type: string
                    description: The time to the first token that 99% of requests must meet.
                    pattern: ^ *([0-9]+(\.[0-9]+)? *[a-zµ]+ *)+$
                  tpotP99:
                    type: string
                    description: The mean time for each further token that 99% of requests must meet.
                    pattern: ^ *([0-9]+(\.[0-9]+)? *[a-zµ]+ *)+$
                minProperties: 1
                description: >-
                  The latency targets that define capacity for `ctl bench`, `ctl plan` and
                  `scaling`. The first two assume 2s and 50ms if it is left out.
              priority:
                type: integer
                minimum: 0
                description: >-
                  When no GPU is free, this Model preempts replicas of lower-priority Models
                  above their `scaling.min`. 100 if left out.
              replicas:
                type: integer
                minimum: 0
                description: The number of replicas to run, over all profiles. 1 if left out.
                maximum: 10000
              profiles:
                type: array
                items:
                  type: object
                  properties:
                    name:
                      description: The profile's name. `default` if left out.
                      type: string
                      maxLength: 253
                      pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                    gpuClass:
                      description: >-
                        The GPU class, as `kubectl get gpunodes` shows it, such as `h100-80g`. Left out
                        for CPUs.
                      type: string
                      pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                    engine:
                      description: The kind of engine. `vllm` if left out.
                      type: string
                      enum:
                      - vllm
                      - sglang
                      - llamacpp
                      - sim
                    install:
                      description: >-
                        The entry of the setting `agent.engines` that starts the engine. The engine's
                        name if left out.
                      type: string
                      pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                    image:
                      description: The engine's image. Required on Kubernetes, except for `sim`.
                      type: string
                    imagePullPolicy:
                      description: When to pull the engine's image, as in a pod.
                      type: string
                      enum:
                      - Always
                      - IfNotPresent
                      - Never
                    imagePullSecrets:
                      description: The Secrets for pulling the engine's image.
                      type: array
                      items:
                        type: object
                        properties:
                          name:
                            description: The name of an object in the Model's namespace.
                            type: string
                        required:
                        - name
                    source:
                      description: Weights to use instead of the Model's `source`, such as a quantised copy.
                      type: string
                      maxLength: 4096
                    launchMode:
                      description: How vLLM starts its workers. `mp` if left out.
                      type: string
                      enum:
                      - mp
                      - ray
                    role:
                      description: >-
                        Whether replicas do prefill or decode, when a Model's `prefill` separates them.
                        Both if left out.
                      type: string
                      enum:
                      - Prefill
                      - Decode
                    tp:
                      description: Tensor parallelism. 1 if left out.
                      type: integer
                      minimum: 1
                      maximum: 1024
                    pp:
                      description: Pipeline parallelism. 1 if left out.
                      type: integer
                      minimum: 1
                      maximum: 1024
                    nodes:
                      description: The number of nodes that one replica spans, all on one fabric. 1 if left out.
                      type: integer
                      minimum: 1
                      maximum: 256
                    gpusPerNode:
                      description: >-
                        The GPUs that a replica uses on each node. `tp` times `pp` divided by `nodes`
                        if left out.
                      type: integer
                      minimum: 1
                      maximum: 256
                    maxConcurrency:
                      description: >-
                        The sequences that one replica runs at once. The engine's own default if left
                        out.
                      type: integer
                      minimum: 1
                      maximum: 1000000
                    kvOffload:
                      description: >-
                        CPU memory in which each data-parallel rank keeps the KV cache that its GPUs
                        have no room for, such as `200GiB`.
                      type: string
                      maxLength: 32
                    args:
                      description: >-
                        Extra engine arguments, added after those that llmgw builds. Numbers need
                        quotes.
                      type: array
                      items:
                        type: string
                    env:
                      description: The engine's environment variables, by name.
                      type: object
                      additionalProperties:
                        type: string
                    secretEnv:
                      description: Environment variables whose values come from Secrets, by name.
                      type: object
                      additionalProperties:
                        type: object
                        properties:
                          name:
                            description: The name of a Secret in the Model's namespace.
                            type: string
                          key:
                            description: The key of the Secret's entry that holds the value.
                            type: string
                        required:
                        - name
                        - key
                    resources:
                      description: The compute resources of each shard, apart from its GPUs.
                      type: object
                      properties:
                        requests:
                          description: The resources that the node must have free for the engine.
                          type: object
                          additionalProperties:
                            x-kubernetes-int-or-string: true
                            pattern: ^[0-9]+(\.[0-9]*)?(|m|k|M|G|T|P|Ki|Mi|Gi|Ti|Pi)$
                        limits:
                          description: The most of each resource that the engine may use.
                          type: object
                          additionalProperties:
                            x-kubernetes-int-or-string: true
                            pattern: ^[0-9]+(\.[0-9]*)?(|m|k|M|G|T|P|Ki|Mi|Gi|Ti|Pi)$
                    resourceClaimTemplateName:
                      description: >-
                        Gets each shard's GPUs through DRA, from this template in the Model's
                        namespace. It must ask for `gpusPerNode` devices.
                      type: string
                    sharedMemory:
                      description: The most that /dev/shm may hold. As much as the pod's memory if left out.
                      x-kubernetes-int-or-string: true
                      pattern: ^[0-9]+(\.[0-9]*)?(|m|k|M|G|T|P|Ki|Mi|Gi|Ti|Pi)$
                    volumes:
                      description: The volumes of engine pods. Only the kinds listed here are supported.
                      type: array
                      items:
                        type: object
                        properties:
                          name:
                            description: The name by which `volumeMounts` refers to the volume.
                            type: string
                          persistentVolumeClaim:
                            description: A PersistentVolumeClaim in the Model's namespace.
                            type: object
                            properties:
                              claimName:
                                description: The name of a PersistentVolumeClaim in the Model's namespace.
                                type: string
                              readOnly:
                                description: Makes every mount of the volume read-only.
                                type: boolean
                            required:
                            - claimName
                          hostPath:
                            description: >-
                              A directory on the node, which must be one of the chart's
                              `models.allowedHostPaths`. A mount's `subPath` selects a part of it.
                            type: object
                            properties:
                              path:
                                description: The path on the node.
                                type: string
                              type:
                                description: "The type of the path, as in a pod's `hostPath`: `Directory`, `DirectoryOrCreate` or `File`."
                                type: string
                            required:
                            - path
                          nfs:
                            description: A directory on an NFS server.
                            type: object
                            properties:
                              server:
                                description: The NFS server's host name or address.
                                type: string
                              path:
                                description: The exported path on the NFS server.
                                type: string
                              readOnly:
                                description: Makes every mount of the volume read-only.
                                type: boolean
                            required:
                            - server
                            - path
                          configMap:
                            description: A ConfigMap's entries, as files.
                            type: object
                            properties:
                              name:
                                description: The name of an object in the Model's namespace.
                                type: string
                            required:
                            - name
                          secret:
                            description: A Secret's entries, as files.
                            type: object
                            properties:
                              secretName:
                                description: The name of a Secret in the Model's namespace.
                                type: string
                            required:
                            - secretName
                          emptyDir:
                            description: Scratch space that is deleted with the pod.
                            type: object
                            properties:
                              medium:
                                description: "The storage medium: `Memory`, or the node's disk if left out."
                                type: string
                              sizeLimit:
                                description: The pod is evicted if the volume grows beyond this size.
                                x-kubernetes-int-or-string: true
                                pattern: ^[0-9]+(\.[0-9]*)?(|m|k|M|G|T|P|Ki|Mi|Gi|Ti|Pi)$
                        required:
                        - name
                    volumeMounts:
                      description: Where volumes are mounted in the engine's container.
                      type: array
                      items:
                        type: object
                        properties:
                          name:
                            description: The name of an entry in `volumes`.
                            type: string
                          mountPath:
                            description: The path at which the volume is mounted in the engine's container.
                            type: string
                          subPath:
                            description: Mounts only this part of the volume.
                            type: string
                          readOnly:
                            description: Mounts the volume read-only. Defaults to false.
                            type: boolean
                        required:
                        - name
                        - mountPath
                    priority:
                      description: >-
                        A profile with a higher priority is placed first, and gets requests first. 100
                        if left out.
                      type: integer
                      minimum: 0
                    weight:
                      description: A replica's capacity relative to others, where 100 is usual.
                      type: integer
                      minimum: 1
                      maximum: 100000
                    startupTimeout:
                      description: >-
                        The time allowed for pulling the image and loading the weights. `20m` if left
                        out.
                      type: string
                      pattern: ^ *([0-9]+(\.[0-9]+)? *[a-zµ]+ *)+$
                  x-kubernetes-validations:
                  - rule: has(self.image) || self.?engine.orValue('') == 'sim'
                    fieldPath: .image
                    message: is required, except for the engine `sim`
                  - rule: "!has(self.source) || self.source.matches('^(/|hf://|s3://)')"
                    fieldPath: .source
                    message: must be an absolute path, hf://org/repo@revision or s3://bucket/prefix
                  - rule: has(self.gpuClass) || self.?engine.orValue('') != 'sglang'
                    fieldPath: .gpuClass
                    message: "is required: SGLang needs GPUs"
                  - rule: has(self.gpuClass) || !has(self.gpusPerNode)
                    fieldPath: .gpusPerNode
                    message: needs a `gpuClass`
                  - rule: self.?engine.orValue('') != 'llamacpp' || self.?nodes.orValue(1) == 1
                    fieldPath: .nodes
                    message: "must be 1: llama.cpp runs on one node"
                  - rule: >-
                      self.?launchMode.orValue('') != 'ray' || (has(self.gpuClass) &&
                      self.?engine.orValue('vllm') == 'vllm')
                    fieldPath: .launchMode
                    message: can be `ray` only for vLLM on GPUs
                  - rule: >-
                      has(self.args) || self.?tp.orValue(1) * self.?pp.orValue(1) %
                      self.?nodes.orValue(1) == 0
                    fieldPath: .nodes
                    message: must divide tp x pp
                description: The engines and hardware on which a replica may run.
                minItems: 1
                maxItems: 32
              rollout:
                type: object
                properties:
                  maxSurge:
                    type: integer
                    minimum: 0
                    description: >-
                      The most extra replicas to run during a rollout, if there is room. 1 if left
                      out.
                  maxUnavailable:
                    type: integer
                    minimum: 0
                    description: >-
                      The most replicas to stop before their replacements are ready, when there is no
                      room for extra ones. 1 if left out.
                  minReady:
                    type: string
                    description: >-
                      How long a new replica must be ready before an old one is stopped. `5s` if left
                      out.
                    pattern: ^ *([0-9]+(\.[0-9]+)? *[a-zµ]+ *)+$
                x-kubernetes-validations:
                - rule: self.?maxSurge.orValue(1) > 0 || self.?maxUnavailable.orValue(1) > 0
                  message: cannot have both `maxSurge` and `maxUnavailable` at 0
                description: How replicas are replaced after a change.
              spread:
                type: string
                enum:
                - Auto
                - Nodes
                - Zones
                description: "`Auto`, the default, spreads replicas over nodes unless that takes room that larger Models need. `Nodes` and `Zones` spread them whatever it costs."
            description: What to serve, and the ways in which llmgw may run it.
            x-kubernetes-validations:
            - rule: has(self.profiles) || has(self.endpoints) || has(self.providers)
              message: >-
                needs `profiles`, or `endpoints` for engines that something else runs, or
                `providers`
            - rule: >-
                has(self.profiles) || !(has(self.source) || has(self.replicas) ||
                has(self.scaling) || has(self.rollout))
              fieldPath: .profiles
              message: is required beside `source`, `replicas`, `scaling` and `rollout`
            - rule: "!has(self.replicas) || !has(self.scaling)"
              fieldPath: .replicas
              message: cannot stand beside `scaling`
            - rule: "!has(self.source) || self.source.matches('^(/|hf://|s3://)')"
              fieldPath: .source
              message: must be an absolute path, hf://org/repo@revision or s3://bucket/prefix
            - rule: >-
                has(self.source) || !has(self.profiles) || self.profiles.all(p, has(p.source)
                || p.?engine.orValue('') == 'sim')
              fieldPath: .source
              message: "is required: the path of the weights"
            - rule: "!has(self.profiles) || self.profiles.all(p, self.profiles.exists_one(q, (has(q.name) ? q.name : 'default') == (has(p.name) ? p.name : 'default')))"
              fieldPath: .profiles
              message: must each have a `name` of their own
          status:
            type: object
            properties:
              observedGeneration:
                type: integer
                minimum: 0
                description: The `metadata.generation` that the controller has acted on.
              conditions:
                type: array
                items:
                  type: object
                  properties:
                    type:
                      description: The name of the condition, such as `Ready`.
                      type: string
                    status:
                      description: "Whether the condition holds: `True`, `False` or `Unknown`."
                      type: string
                    reason:
                      description: A one-word, machine-readable reason for the condition's status.
                      type: string
                    message:
                      description: A human-readable explanation of the condition's status. It may be empty.
                      type: string
                    observedGeneration:
                      description: The `metadata.generation` that the condition describes.
                      type: integer
                      minimum: 0
                    lastTransitionTime:
                      description: The time when the condition's `status` last changed.
                      type: string
                      format: date-time
                  required:
                  - type
                  - status
                  - reason
                  - message
                description: "The Model's conditions. `Accepted`: its spec is valid and applied. `Available`: it can answer requests. `Ready`: it has all its replicas, and none is out of date."
                x-kubernetes-list-type: map
                x-kubernetes-list-map-keys:
                - type
              health:
                type: string
                description: "The Model's health, as in the console and alerts: Ready, Idle, Starting, Degraded, Failing or Unknown."
              servedName:
                type: string
                description: The name that clients send in a request's `model` field.
              desiredReplicas:
                type: integer
                minimum: 0
                description: The number of replicas that the applied spec or the autoscaler asks for.
              replicas:
                type: integer
                minimum: 0
                description: The number of replicas that are starting or serving.
              readyReplicas:
                type: integer
                minimum: 0
                description: The number of replicas that are serving requests.
              updatedReplicas:
                type: integer
                minimum: 0
                description: The number of serving replicas that match the Model's current spec.
              selector:
                type: string
                description: >-
                  The label selector for the Model's pods that serve HTTP, for use by an
                  autoscaler.
              placement:
                type: array
                items:
                  type: string
                description: The reasons why a missing replica cannot be placed in each pool.
              revisions:
                type: object
                additionalProperties:
                  type: string
                description: >-
                  The revision of the weights that all replicas use, for each `hf://` or `s3://`
                  source.
              downloads:
                type: array
                items:
                  type: object
                  properties:
                    node:
                      description: The name of the node that is downloading the weights.
                      type: string
                    doneBytes:
                      description: The number of bytes downloaded so far.
                      type: integer
                      minimum: 0
                    totalBytes:
                      description: The total size of the download in bytes, or 0 until the files have been listed.
                      type: integer
                      minimum: 0
                  required:
                  - node
                  - doneBytes
                  - totalBytes
                description: The progress of each node that is downloading the Model's weights.
              lastFailure:
                type: object
                properties:
                  replica:
                    type: string
                    description: The name of the replica that failed.
                  node:
                    type: string
                    description: The node that ran the failed shard.
                  time:
                    type: string
                    description: The time when the replica failed.
                  message:
                    type: string
                    description: The cause of the failure, using the engine's own error message if there was one.
                  logTail:
                    type: array
                    items:
                      type: string
                    description: The last lines of the failed shard's log.
                required:
                - replica
                - node
                - message
                - logTail
                description: The most recent replica failure since the Model's profiles last changed.
              retryAt:
                type: string
                description: The time when the controller will next try to start a replica after a failure.
            required:
            - observedGeneration
            - conditions
            - desiredReplicas
            - replicas
            - readyReplicas
            - updatedReplicas
            - selector
            description: The observed state of the Model.
        required:
        - spec
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: pools.llmgw.dev
  annotations:
    helm.sh/resource-policy: keep
spec:
  group: llmgw.dev
  scope: Cluster
  names:
    kind: Pool
    singular: pool
    plural: pools
    shortNames:
    - llmpool
    categories:
    - llmgw
  versions:
  - name: v1alpha1
    served: true
    storage: true
    subresources:
      status: {}
    additionalPrinterColumns:
    - name: Class
      type: string
      jsonPath: .spec.gpuClass
    - name: Fabric
      type: string
      jsonPath: .spec.fabric.name
    - name: Status
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].reason
    - name: Nodes
      type: integer
      jsonPath: .status.nodes
    - name: GPUs
      type: integer
      jsonPath: .status.gpus
    - name: Free
      type: integer
      jsonPath: .status.freeGpus
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
    - name: Message
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].message
      priority: 1
    schema:
      openAPIV3Schema:
        description: Hardware that is granted to llmgw. Nothing outside a Pool is used.
        type: object
        properties:
          apiVersion:
            type: string
          kind:
            type: string
          metadata:
            type: object
          spec:
            type: object
            properties:
              gpuClass:
                type: string
                description: >-
                  The GPU class, as `kubectl get gpunodes` shows it, such as `h100-80g`. Left out
                  for CPUs.
                maxLength: 253
                pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
              fabric:
                type: object
                properties:
                  name:
                    type: string
                    description: >-
                      The fabric's name. Nodes whose ports have the same fabric name are trusted to
                      reach one another.
                    maxLength: 253
                    pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                  hcas:
                    type: array
                    items:
                      type: string
                      pattern: ^[A-Za-z0-9_.-]+(:[0-9]{1,9})?$
                    description: "The RDMA devices on this fabric: `mlx5_0` for every port of a device, or `mlx5_0:2` for one port."
                  gidPrefix:
                    type: string
                    description: >-
                      The subnet prefix of the fabric's ports, if its subnet manager assigns a unique
                      prefix.
                required:
                - name
                x-kubernetes-validations:
                - rule: "!has(self.hcas) || size(self.hcas) == 0 || !has(self.gidPrefix)"
                  message: gidPrefix cannot stand beside hcas
                - rule: self.name != 'unknown'
                  message: name cannot be `unknown`
                description: >-
                  The InfiniBand or RoCE fabric that the nodes share. Replicas on several nodes
                  need one.
              nodeSelector:
                type: object
                additionalProperties:
                  type: string
                description: The labels that a node must have. Every node with the class if left out.
              relativeCost:
                type: number
                description: >-
                  The pool's cost relative to other pools. Cheaper pools are filled first. 1 if
                  left out.
                minimum: 0
                maximum: 1000000
              gpuAllocation:
                type: string
                enum:
                - DevicePlugin
                - Pinned
                description: "`DevicePlugin`, the default, requests nvidia.com/gpu. `Pinned` takes exact cards, and only on tainted nodes."
              tolerations:
                type: array
                items:
                  type: object
                  properties:
                    key:
                      description: The taint key to tolerate. Matches every key if left out.
                      type: string
                    operator:
                      description: How the taint's value is matched. Defaults to `Equal`.
                      type: string
                      enum:
                      - Equal
                      - Exists
                    value:
                      description: The taint value to match when the operator is `Equal`.
                      type: string
                    effect:
                      description: The taint effect to tolerate. Matches every effect if left out.
                      type: string
                      enum:
                      - NoSchedule
                      - PreferNoSchedule
                      - NoExecute
                    tolerationSeconds:
                      description: How many seconds a pod stays on a node after a `NoExecute` taint is added.
                      type: integer
                description: The tolerations of engine pods. Nodes with other taints are not used.
                maxItems: 64
              runtimeClassName:
                type: string
                description: The RuntimeClass of engine pods.
              priorityClassName:
                type: string
                description: |-
                  The PriorityClass of engine pods. They preempt pods of a lower class, and pods of a higher class preempt them
                  without a drain. The chart's `models.priorityClassName` if left out.
              rdmaResources:
                type: object
                additionalProperties:
                  x-kubernetes-int-or-string: true
                  pattern: ^[0-9]+(\.[0-9]*)?(|m|k|M|G|T|P|Ki|Mi|Gi|Ti|Pi)$
                description: |-
                  The RDMA resources that each pod requests if its replica spans several nodes or has a `role`, such as
                  `rdma/hca_shared_devices_a: 1`.
              hostRdmaNames:
                type: boolean
                description: >-
                  Whether RDMA devices have the same names in a pod as on its node, so that
                  engines can be told which to use. As `hostNetwork` if left out.
              hostNetwork:
                type: boolean
                description: >-
                  Whether engine pods use their node's network. The chart's
                  `models.allowHostNetwork` must allow it.
              podAnnotations:
                type: object
                additionalProperties:
                  type: string
                description: Annotations for engine pods, such as those that attach a second network.
              podLabels:
                type: object
                additionalProperties:
                  type: string
                description: Labels for engine pods, such as `kueue.x-k8s.io/queue-name`.
              cdiKind:
                type: string
                description: >-
                  The CDI device kind of `Pinned` GPUs, if the container runtime uses CDI, such
                  as `runtime.nvidia.com/gpu`.
                pattern: ^[a-z0-9.-]+/[a-z0-9._-]+$
            description: "Hardware that is granted to llmgw: one GPU class on one fabric."
            x-kubernetes-validations:
            - rule: has(self.gpuClass) || self.?gpuAllocation.orValue('') != 'Pinned'
              fieldPath: .gpuAllocation
              message: can be `Pinned` only with a `gpuClass`
            - rule: "!has(self.tolerations) || self.tolerations.all(t, has(t.key) || t.?operator.orValue('') == 'Exists')"
              fieldPath: .tolerations
              message: "each needs a `key`, or `operator: Exists`"
          status:
            type: object
            properties:
              observedGeneration:
                type: integer
                minimum: 0
                description: The `metadata.generation` that the controller has acted on.
              conditions:
                type: array
                items:
                  type: object
                  properties:
                    type:
                      description: The name of the condition, such as `Ready`.
                      type: string
                    status:
                      description: "Whether the condition holds: `True`, `False` or `Unknown`."
                      type: string
                    reason:
                      description: A one-word, machine-readable reason for the condition's status.
                      type: string
                    message:
                      description: A human-readable explanation of the condition's status. It may be empty.
                      type: string
                    observedGeneration:
                      description: The `metadata.generation` that the condition describes.
                      type: integer
                      minimum: 0
                    lastTransitionTime:
                      description: The time when the condition's `status` last changed.
                      type: string
                      format: date-time
                  required:
                  - type
                  - status
                  - reason
                  - message
                description: "The Pool's conditions. `Accepted`: its spec is valid and applied. `Ready`: it also has a usable node."
                x-kubernetes-list-type: map
                x-kubernetes-list-map-keys:
                - type
              nodes:
                type: integer
                minimum: 0
                description: >-
                  The number of nodes that match the Pool and whose hardware no older Pool has
                  claimed.
              gpus:
                type: integer
                minimum: 0
                description: The number of GPUs of the Pool's class on its nodes.
              freeGpus:
                type: integer
                minimum: 0
                description: The number of the Pool's GPUs that are available to a new replica.
              replicas:
                type: integer
                minimum: 0
                description: The number of replicas placed in the Pool.
            required:
            - observedGeneration
            - conditions
            - nodes
            - gpus
            - freeGpus
            - replicas
            description: The observed state of the Pool.
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: teams.llmgw.dev
  annotations:
    helm.sh/resource-policy: keep
spec:
  group: llmgw.dev
  scope: Cluster
  names:
    kind: Team
    singular: team
    plural: teams
    shortNames:
    - llmteam
    categories:
    - llmgw
  versions:
  - name: v1alpha1
    served: true
    storage: true
    subresources:
      status: {}
    additionalPrinterColumns:
    - name: Path
      type: string
      jsonPath: .status.path
    - name: Status
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].reason
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
    - name: Message
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].message
      priority: 1
    schema:
      openAPIV3Schema:
        description: >-
          A team, with its limits, projects, groups and service accounts. Deleting it
          revokes its keys, and keeps its usage.
        type: object
        properties:
          apiVersion:
            type: string
          kind:
            type: string
          metadata:
            type: object
          spec:
            type: object
            properties:
              org:
                type: string
                description: The team's organisation, which is created if it does not exist.
                minLength: 1
                maxLength: 63
              name:
                type: string
                description: The team's name in its org. That of the resource if left out.
                minLength: 1
                maxLength: 63
              adopt:
                type: boolean
                description: >-
                  Takes over a team, projects and keys of these names that were made with `llmgw
                  ctl`.
              limits:
                type: object
                properties:
                  rpm:
                    type: integer
                    minimum: 0
                    description: The most requests in any minute.
                  tpm:
                    type: integer
                    minimum: 0
                    description: The most tokens in any minute, not counting cached input.
                  concurrency:
                    type: integer
                    minimum: 0
                    description: The most requests in flight at once.
                  dailyBudget:
                    type: number
                    minimum: 0
                    description: The budget for each UTC day, in the units of the Models' prices.
                  monthlyBudget:
                    type: number
                    minimum: 0
                    description: The budget for each calendar month, in the units of the Models' prices.
                  models:
                    type: array
                    items:
                      type: string
                    description: The models that may be used, by served name or alias. An empty list allows none.
                  budgetFallback:
                    type: string
                    description: A free model, which answers when a budget does not cover a request.
                  band:
                    type: string
                    description: The priority band.
                  routingProfile:
                    type: string
                    description: The routing profile for requests that do not name one.
                  isolateCache:
                    type: boolean
                    description: The team shares no prefix cache with other teams. This is the default.
                  allowPinning:
                    type: boolean
                    description: Requests may name their replica.
                  allowExternal:
                    type: boolean
                    description: >-
                      Whether requests may go to a provider outside the organisation. At least one
                      level must set true, and no level may set false.
                  tags:
                    type: array
                    items:
                      type: string
                    description: Tags that are added to each request's own tags, for breaking down usage.
                  exportTo:
                    type: string
                    description: >-
                      The entry of the `contentExports` setting to which prompts and responses are
                      exported.
                  observe:
                    type: object
                    properties:
                      rpm:
                        type: integer
                        minimum: 0
                        description: The most requests in any minute.
                      tpm:
                        type: integer
                        minimum: 0
                        description: The most tokens in any minute, not counting cached input.
                      concurrency:
                        type: integer
                        minimum: 0
                        description: The most requests in flight at once.
                      dailyBudget:
                        type: number
                        minimum: 0
                        description: The budget for each UTC day, in the units of the Models' prices.
                      monthlyBudget:
                        type: number
                        minimum: 0
                        description: The budget for each calendar month, in the units of the Models' prices.
                    description: Limits that are only reported when they are exceeded. They refuse no requests.
                description: Limits on all of the team's keys together.
              groups:
                type: object
                properties:
                  members:
                    type: array
                    items:
                      type: string
                    description: Groups whose members get the role `member`.
                  admins:
                    type: array
                    items:
                      type: string
                    description: Groups whose members get the role `team-admin`.
                description: >-
                  Groups at the OpenID provider. Their people get an account in the team when
                  they first sign in.
              projects:
                type: array
                items:
                  type: object
                  properties:
                    name:
                      description: The project's name in the team.
                      type: string
                    limits:
                      description: Limits on all of the project's keys together.
                      type: object
                      properties:
                        rpm:
                          description: The most requests in any minute.
                          type: integer
                          minimum: 0
                        tpm:
                          description: The most tokens in any minute, not counting cached input.
                          type: integer
                          minimum: 0
                        concurrency:
                          description: The most requests in flight at once.
                          type: integer
                          minimum: 0
                        dailyBudget:
                          description: The budget for each UTC day, in the units of the Models' prices.
                          type: number
                          minimum: 0
                        monthlyBudget:
                          description: The budget for each calendar month, in the units of the Models' prices.
                          type: number
                          minimum: 0
                        models:
                          description: The models that may be used, by served name or alias. An empty list allows none.
                          type: array
                          items:
                            type: string
                        budgetFallback:
                          description: A free model, which answers when a budget does not cover a request.
                          type: string
                        band:
                          description: The priority band.
                          type: string
                        routingProfile:
                          description: The routing profile for requests that do not name one.
                          type: string
                        isolateCache:
                          description: The team shares no prefix cache with other teams. This is the default.
                          type: boolean
                        allowPinning:
                          description: Requests may name their replica.
                          type: boolean
                        allowExternal:
                          description: >-
                            Whether requests may go to a provider outside the organisation. At least one
                            level must set true, and no level may set false.
                          type: boolean
                        tags:
                          description: Tags that are added to each request's own tags, for breaking down usage.
                          type: array
                          items:
                            type: string
                        exportTo:
                          description: >-
                            The entry of the `contentExports` setting to which prompts and responses are
                            exported.
                          type: string
                        observe:
                          description: Limits that are only reported when they are exceeded. They refuse no requests.
                          type: object
                          properties:
                            rpm:
                              description: The most requests in any minute.
                              type: integer
                              minimum: 0
                            tpm:
                              description: The most tokens in any minute, not counting cached input.
                              type: integer
                              minimum: 0
                            concurrency:
                              description: The most requests in flight at once.
                              type: integer
                              minimum: 0
                            dailyBudget:
                              description: The budget for each UTC day, in the units of the Models' prices.
                              type: number
                              minimum: 0
                            monthlyBudget:
                              description: The budget for each calendar month, in the units of the Models' prices.
                              type: number
                              minimum: 0
                    serviceAccounts:
                      description: >-
                        Service accounts whose pods may call the API with their projected token. Each
                        counts as a key named `NAMESPACE:NAME`.
                      type: array
                      items:
                        type: object
                        properties:
                          namespace:
                            description: The service account's namespace.
                            type: string
                          name:
                            description: The service account's name. Every service account of the namespace if left out.
                            type: string
                          issuer:
                            description: The cluster's name in the settings' `auth.issuers`. `kubernetes` if left out.
                            type: string
                        required:
                        - namespace
                    keys:
                      description: The project's keys. A key removed from this list is revoked.
                      type: array
                      items:
                        type: object
                        properties:
                          name:
                            description: The key's name in the project.
                            type: string
                          limits:
                            description: Limits on this key alone.
                            type: object
                            properties:
                              rpm:
                                description: The most requests in any minute.
                                type: integer
                                minimum: 0
                              tpm:
                                description: The most tokens in any minute, not counting cached input.
                                type: integer
                                minimum: 0
                              concurrency:
                                description: The most requests in flight at once.
                                type: integer
                                minimum: 0
                              dailyBudget:
                                description: The budget for each UTC day, in the units of the Models' prices.
                                type: number
                                minimum: 0
                              monthlyBudget:
                                description: The budget for each calendar month, in the units of the Models' prices.
                                type: number
                                minimum: 0
                              models:
                                description: The models that may be used, by served name or alias. An empty list allows none.
                                type: array
                                items:
                                  type: string
                              budgetFallback:
                                description: A free model, which answers when a budget does not cover a request.
                                type: string
                              band:
                                description: The priority band.
                                type: string
                              routingProfile:
                                description: The routing profile for requests that do not name one.
                                type: string
                              isolateCache:
                                description: The team shares no prefix cache with other teams. This is the default.
                                type: boolean
                              allowPinning:
                                description: Requests may name their replica.
                                type: boolean
                              allowExternal:
                                description: >-
                                  Whether requests may go to a provider outside the organisation. At least one
                                  level must set true, and no level may set false.
                                type: boolean
                              tags:
                                description: Tags that are added to each request's own tags, for breaking down usage.
                                type: array
                                items:
                                  type: string
                              exportTo:
                                description: >-
                                  The entry of the `contentExports` setting to which prompts and responses are
                                  exported.
                                type: string
                              observe:
                                description: Limits that are only reported when they are exceeded. They refuse no requests.
                                type: object
                                properties:
                                  rpm:
                                    description: The most requests in any minute.
                                    type: integer
                                    minimum: 0
                                  tpm:
                                    description: The most tokens in any minute, not counting cached input.
                                    type: integer
                                    minimum: 0
                                  concurrency:
                                    description: The most requests in flight at once.
                                    type: integer
                                    minimum: 0
                                  dailyBudget:
                                    description: The budget for each UTC day, in the units of the Models' prices.
                                    type: number
                                    minimum: 0
                                  monthlyBudget:
                                    description: The budget for each calendar month, in the units of the Models' prices.
                                    type: number
                                    minimum: 0
                          token:
                            description: JWTs that match this rule stand for the key, which then has no secret.
                            type: object
                            properties:
                              issuer:
                                description: The issuer's name in the `auth.issuers` setting.
                                type: string
                              claims:
                                description: >-
                                  The claims that the JWT must have. A nested claim is named as `outer/inner`. A
                                  value may have one `*`, which matches any text.
                                type: object
                                additionalProperties:
                                  type: string
                            required:
                            - issuer
                            - claims
                          secret:
                            description: >-
                              The Kubernetes Secret to which the key's secret is written. Without this or
                              `token`, `llmgw ctl keys rotate` issues one.
                            type: object
                            properties:
                              namespace:
                                description: >-
                                  The Secret's namespace. It needs the RoleBinding `llmgw-team-NAME`, with the
                                  name of the Team.
                                type: string
                              name:
                                description: The Secret's name. The API key is written to its `api-key` entry.
                                type: string
                            required:
                            - namespace
                            - name
                        required:
                        - name
                  required:
                  - name
                description: >-
                  The team's projects. A project removed from this list is deleted, and its keys
                  are revoked.
            required:
            - org
            description: A team, with all that it needs to use the models.
            x-kubernetes-validations:
            - rule: "self.org == oldSelf.org && (has(self.name) ? has(oldSelf.name) && self.name == oldSelf.name : !has(oldSelf.name))"
              message: "`org` and `name` cannot change, since that would revoke every key"
          status:
            type: object
            properties:
              observedGeneration:
                type: integer
                minimum: 0
                description: The `metadata.generation` that the controller has acted on.
              conditions:
                type: array
                items:
                  type: object
                  properties:
                    type:
                      description: The name of the condition, such as `Ready`.
                      type: string
                    status:
                      description: "Whether the condition holds: `True`, `False` or `Unknown`."
                      type: string
                    reason:
                      description: A one-word, machine-readable reason for the condition's status.
                      type: string
                    message:
                      description: A human-readable explanation of the condition's status. It may be empty.
                      type: string
                    observedGeneration:
                      description: The `metadata.generation` that the condition describes.
                      type: integer
                      minimum: 0
                    lastTransitionTime:
                      description: The time when the condition's `status` last changed.
                      type: string
                      format: date-time
                  required:
                  - type
                  - status
                  - reason
                  - message
                description: "The Team's conditions. `Ready`: its spec is applied, and every key has been written to its Secret."
                x-kubernetes-list-type: map
                x-kubernetes-list-map-keys:
                - type
              path:
                type: string
                description: The path that identifies the team in `llmgw ctl` commands.
            required:
            - observedGeneration
            - conditions
            description: The observed state of the Team.
        required:
        - spec
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: replicas.llmgw.dev
  annotations:
    helm.sh/resource-policy: keep
spec:
  group: llmgw.dev
  scope: Namespaced
  names:
    kind: Replica
    singular: replica
    plural: replicas
    shortNames:
    - llmreplica
    categories:
    - llmgw
  versions:
  - name: v1alpha1
    served: true
    storage: true
    subresources: {}
    additionalPrinterColumns:
    - name: Model
      type: string
      jsonPath: .spec.model
    - name: Profile
      type: string
      jsonPath: .spec.profile
    - name: Status
      type: string
      jsonPath: .status.state
    - name: Up-to-date
      type: boolean
      jsonPath: .status.upToDate
    - name: Pool
      type: string
      jsonPath: .spec.pool
    - name: Nodes
      type: string
      jsonPath: .spec.nodes
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
    - name: Message
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].message
      priority: 1
    schema:
      openAPIV3Schema:
        description: >-
          One running copy of a Model, with a pod on each of its nodes. The controller
          writes it; delete one to have it replaced.
        type: object
        properties:
          apiVersion:
            type: string
          kind:
            type: string
          metadata:
            type: object
          spec:
            type: object
            properties:
              model:
                type: string
                description: The name of the Model that owns the replica.
              profile:
                type: string
                description: The name of the Model's profile that the replica runs.
              revision:
                type: string
                description: >-
                  A hash of the replica's workload. It differs between replicas whose engines are
                  configured differently.
              pool:
                type: string
                description: The name of the Pool whose hardware the replica uses.
              fabric:
                type: string
                description: >-
                  The network fabric that the replica uses. It is set when the replica needs one,
                  as when it spans several nodes.
              nodes:
                type: array
                items:
                  type: string
                  maxLength: 253
                description: >-
                  The nodes that the replica runs on, in rank order. The pod of rank N is named
                  REPLICA-N.
                maxItems: 256
              gpusPerNode:
                type: integer
                minimum: 0
                description: The number of GPUs that the replica uses on each of its nodes.
            required:
            - model
            - profile
            - revision
            - pool
            - nodes
            - gpusPerNode
            description: What the replica runs and where it was placed. It cannot be changed.
            x-kubernetes-validations:
            - rule: self == oldSelf
              message: cannot be changed; edit the Model
          status:
            type: object
            properties:
              conditions:
                type: array
                items:
                  type: object
                  properties:
                    type:
                      description: The name of the condition, such as `Ready`.
                      type: string
                    status:
                      description: "Whether the condition holds: `True`, `False` or `Unknown`."
                      type: string
                    reason:
                      description: A one-word, machine-readable reason for the condition's status.
                      type: string
                    message:
                      description: A human-readable explanation of the condition's status. It may be empty.
                      type: string
                    observedGeneration:
                      description: The `metadata.generation` that the condition describes.
                      type: integer
                      minimum: 0
                    lastTransitionTime:
                      description: The time when the condition's `status` last changed.
                      type: string
                      format: date-time
                  required:
                  - type
                  - status
                  - reason
                  - message
                description: "The replica's conditions. `Ready`: it can receive requests."
                x-kubernetes-list-type: map
                x-kubernetes-list-map-keys:
                - type
              state:
                type: string
                description: "The replica's state: Pending, Starting, Ready, Unreachable, Draining, Stopping, Failed or Unknown."
              upToDate:
                type: boolean
                description: Whether the replica matches its Model's current spec.
              endpoint:
                type: string
                description: The address at which the replica serves requests.
              shardStates:
                type: array
                items:
                  type: string
                description: >-
                  The state of each of the replica's shards in rank order, as last reported by
                  its node's agent.
            required:
            - conditions
            - state
            - upToDate
            - shardStates
            description: The observed state of the replica.
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: gpunodes.llmgw.dev
  annotations:
    helm.sh/resource-policy: keep
spec:
  group: llmgw.dev
  scope: Cluster
  names:
    kind: GpuNode
    singular: gpunode
    plural: gpunodes
    shortNames:
    - llmnode
    categories:
    - llmgw
  versions:
  - name: v1alpha1
    served: true
    storage: true
    subresources: {}
    additionalPrinterColumns:
    - name: Status
      type: string
      jsonPath: .status.state
    - name: GPUs
      type: string
      jsonPath: .status.classes
    - name: Free
      type: integer
      jsonPath: .status.freeGpus
    - name: Fabrics
      type: string
      jsonPath: .status.fabrics
    - name: Pools
      type: string
      jsonPath: .status.pools
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
    - name: Message
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].message
      priority: 1
    schema:
      openAPIV3Schema:
        description: The GPUs and RDMA ports of the Node of the same name. The controller writes it.
        type: object
        properties:
          apiVersion:
            type: string
          kind:
            type: string
          metadata:
            type: object
          status:
            type: object
            properties:
              conditions:
                type: array
                items:
                  type: object
                  properties:
                    type:
                      description: The name of the condition, such as `Ready`.
                      type: string
                    status:
                      description: "Whether the condition holds: `True`, `False` or `Unknown`."
                      type: string
                    reason:
                      description: A one-word, machine-readable reason for the condition's status.
                      type: string
                    message:
                      description: A human-readable explanation of the condition's status. It may be empty.
                      type: string
                    observedGeneration:
                      description: The `metadata.generation` that the condition describes.
                      type: integer
                      minimum: 0
                    lastTransitionTime:
                      description: The time when the condition's `status` last changed.
                      type: string
                      format: date-time
                  required:
                  - type
                  - status
                  - reason
                  - message
                description: "The node's conditions. `Ready`: its agent is connected and can probe the hardware. `FabricMismatch`: the node does not appear to be on a fabric that it is declared to be on."
                x-kubernetes-list-type: map
                x-kubernetes-list-map-keys:
                - type
              state:
                type: string
                description: "The node's state: Ready, Unreachable, Lost or Unknown, followed by Cordoned, Draining or Drained if one applies."
              classes:
                type: string
                description: The number of GPUs of each class on the node, such as `8 x h100-80g`.
              freeGpus:
                type: integer
                minimum: 0
                description: The number of the node's GPUs that are available to a new replica.
              fabrics:
                type: array
                items:
                  type: string
                description: The network fabrics that the node is known to be attached to.
              pools:
                type: array
                items:
                  type: string
                description: The pools that the node belongs to.
              replicas:
                type: array
                items:
                  type: string
                description: The replicas that have a shard on the node.
              source:
                type: string
                description: "The source of the node's GPU information: nvml, nvidia-smi, labels, pool, simulated or none."
              driverVersion:
                type: string
                description: The version of the NVIDIA driver on the node.
              agentVersion:
                type: string
                description: The version of the llmgw agent on the node.
              gpus:
                type: array
                items:
                  type: object
                  properties:
                    uuid:
                      description: The GPU's UUID, as reported by the driver.
                      type: string
                    class:
                      description: The GPU's class, such as `h100-80g`, by which Pools and profiles select it.
                      type: string
                    replica:
                      description: The replica that this particular GPU is assigned to, if any.
                      type: string
                    problem:
                      description: The reason why the GPU cannot be used, if any.
                      type: string
                  required:
                  - uuid
                  - class
                description: The node's GPUs, ordered by PCI bus ID.
              ports:
                type: array
                items:
                  type: object
                  properties:
                    name:
                      description: The port's device name and port number, such as `mlx5_0:1`.
                      type: string
                    active:
                      description: Whether the port's link is up.
                      type: boolean
                    rateGbps:
                      description: The port's link rate in gigabits per second, rounded down.
                      type: integer
                      minimum: 0
                    fabric:
                      description: The fabric that the port is on, according to a Pool or the agent's settings.
                      type: string
                  required:
                  - name
                  - active
                description: The node's InfiniBand and RoCE ports.
            required:
            - conditions
            - state
            - classes
            - freeGpus
            - fabrics
            - pools
            - replicas
            - source
            - gpus
            - ports
            description: The observed hardware and state of the node.
