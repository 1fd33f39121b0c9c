# Uses no GPU until it is asked. The first request waits for the download and for the engine's start.
# It needs the Pool of vllm-one-gpu.yaml.
apiVersion: llmgw.dev/v1alpha1
kind: Model
metadata: {name: qwen-on-demand, namespace: llmgw-models}
spec:
  source: hf://Qwen/Qwen3-8B
  slo: {ttftP99: 2s, tpotP99: 50ms}
  scaling: {min: 0, max: 4, idleTimeout: 30m}
  priority: 50
  profiles:
    - image: vllm/vllm-openai:v0.35.0
      gpuClass: l40s-45g
      maxConcurrency: 64
      args: [--max-model-len, "32768"]
