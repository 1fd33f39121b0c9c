# Two models on engines that something else runs.
apiVersion: llmgw.dev/v1alpha1
kind: Model
metadata:
  name: llama-70b
spec:
  servedName: meta-llama/Llama-3.3-70B-Instruct
  aliases: [default]
  fallbacks: [smol]
  endpoints:
    - {url: "http://gpu-1.example.com:8000", maxConcurrency: 256}
    - {url: "http://gpu-2.example.com:30000", engine: sglang}
---
apiVersion: llmgw.dev/v1alpha1
kind: Model
metadata:
  name: smol
spec:
  endpoints:
    - url: http://127.0.0.1:8000
      engine: llamacpp
