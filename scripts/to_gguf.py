"""Converts SmolLM2's safetensors to an 8-bit GGUF file, without torch: to_gguf.py MODEL_DIR OUT.gguf"""

import json
import struct
import sys
from pathlib import Path
from typing import Any

import gguf
import numpy as np

Json = dict[str, Any]


def add_architecture(writer: gguf.GGUFWriter, config: Json) -> None:
    writer.add_name("SmolLM2-135M-Instruct")
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_rope_dimension_count(config["hidden_size"] // config["num_attention_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0)
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])


def add_tokenizer(writer: gguf.GGUFWriter, tokenizer: Json, chat_template: str) -> None:
    ids: dict[str, int] = tokenizer["model"]["vocab"]
    special = {token["id"] for token in tokenizer["added_tokens"] if token["special"]}
    merges = tokenizer["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(ids, key=ids.__getitem__))
    writer.add_token_types([gguf.TokenType.CONTROL if i in special else gguf.TokenType.NORMAL for i in range(len(ids))])
    writer.add_token_merges([merge if isinstance(merge, str) else " ".join(merge) for merge in merges])
    writer.add_add_bos_token(False)
    writer.add_chat_template(chat_template)


def add_tensors(writer: gguf.GGUFWriter, config: Json, weights: bytes) -> None:
    (index_size,) = struct.unpack_from("<Q", weights)
    index: Json = json.loads(weights[8 : 8 + index_size])
    index.pop("__metadata__", None)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    rotary_heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    for name, entry in index.items():
        ggml_name = names.get_name(name, try_suffixes=(".weight",))
        if ggml_name is None or entry["dtype"] != "BF16":
            sys.exit(f"unexpected tensor {name}")
        start, end = entry["data_offsets"]
        halves = np.frombuffer(weights, "<u2", (end - start) // 2, 8 + index_size + start)
        tensor = (halves.astype(np.uint32) << 16).view(np.float32).reshape(entry["shape"])
        if heads := rotary_heads.get(name.split(".")[-2]):
            # The source keeps the two rotary halves apart, and ggml interleaves them.
            tensor = tensor.reshape(heads, 2, -1, tensor.shape[1]).swapaxes(1, 2).reshape(tensor.shape)
        if tensor.ndim == 1:
            writer.add_tensor(ggml_name, tensor)
        else:
            q8 = gguf.GGMLQuantizationType.Q8_0
            writer.add_tensor(ggml_name, gguf.quants.quantize(tensor, q8), raw_dtype=q8)


def main(source: Path, output: Path) -> None:
    config, tokenizer, tokenizer_config = (
        json.loads((source / f"{name}.json").read_bytes()) for name in ("config", "tokenizer", "tokenizer_config")
    )
    writer = gguf.GGUFWriter(output, "llama")
    add_architecture(writer, config)
    add_tokenizer(writer, tokenizer, tokenizer_config["chat_template"])
    add_tensors(writer, config, (source / "model.safetensors").read_bytes())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
