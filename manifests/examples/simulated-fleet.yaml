# What `make demo` runs. The GPUs, the fabrics and the engines are all simulated.
apiVersion: llmgw.dev/v1alpha1
kind: Pool
metadata: {name: h100-ib-a}
spec:
  gpuClass: h100-80g
  fabric: {name: ib-a, hcas: [mlx5_0, mlx5_1]}
  nodeSelector: {example.com/hall: a}
---
apiVersion: llmgw.dev/v1alpha1
kind: Pool
metadata: {name: h100-ib-b}
spec:
  gpuClass: h100-80g
  fabric: {name: ib-b, hcas: [mlx5_0, mlx5_1]}
  nodeSelector: {example.com/hall: b}
---
apiVersion: llmgw.dev/v1alpha1
kind: Model
metadata: {name: large}
spec:
  replicas: 1
  fallbacks: [medium]
  price: {input: 3, cachedInput: 0.3, output: 12}
  profiles:
    - {name: two-node, engine: sim, gpuClass: h100-80g, tp: 16, nodes: 2, args: [--startup-delay, 3s]}
---
apiVersion: llmgw.dev/v1alpha1
kind: Model
metadata: {name: medium}
spec:
  aliases: [default]
  price: {input: 0.8, cachedInput: 0.1, output: 3}
  replicas: 3
  profiles:
    - {name: a100, engine: sim, gpuClass: a100-80g, tp: 4, args: [--startup-delay, 2s]}
    - {name: l40s, engine: sim, gpuClass: l40s-45g, tp: 4, priority: 50, weight: 40, args: [--step-time, 20ms]}
---
apiVersion: llmgw.dev/v1alpha1
kind: Model
metadata: {name: small}
spec:
  replicas: 2
  price: {input: 0.1, cachedInput: 0.1, output: 0.4}
  profiles:
    - {name: l40s, engine: sim, gpuClass: l40s-45g}
