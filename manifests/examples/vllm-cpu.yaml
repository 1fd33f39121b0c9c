# A small model on a CPU build of vLLM, which must be on PATH. It takes about 3.5 GB of memory and a minute to start.
apiVersion: llmgw.dev/v1alpha1
kind: Model
metadata: {name: smol}
spec:
  source: hf://HuggingFaceTB/SmolLM2-135M-Instruct
  profiles:
    - name: cpu
      engine: vllm
      args:
        - --dtype=float32
        - --enforce-eager
        - --max-model-len=2048
        - --kv-cache-memory-bytes=300000000
        - --gpu-memory-utilization=0.2
      env: {VLLM_CPU_OMP_THREADS_BIND: nobind, OMP_NUM_THREADS: "1", TORCHDYNAMO_DISABLE: "1"}
