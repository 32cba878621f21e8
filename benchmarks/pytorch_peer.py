"""Trains a workload's model with transformers and PyTorch, and prints a line after each step.

It runs in the peer's own environment, so it is given the workload as JSON.
"""

import argparse
import json

import torch
import transformers


def transformers_config(model: dict) -> transformers.PretrainedConfig:
    shape = {
        "vocab_size": model["vocab_size"],
        "num_hidden_layers": model["layers"],
        "hidden_size": model["width"],
        "intermediate_size": model["mlp_width"],
        "num_attention_heads": model["heads"],
        "num_key_value_heads": model.get("kv_heads", model["heads"]),
        "tie_word_embeddings": False,
        "use_cache": False,
    }
    if "moe" not in model:
        return transformers.LlamaConfig(**shape)
    mla, moe = model["mla"], model["moe"]
    return transformers.DeepseekV3Config(
        **shape,
        q_lora_rank=mla["q_rank"],
        kv_lora_rank=mla["kv_rank"],
        qk_nope_head_dim=model["head_dim"],
        qk_rope_head_dim=mla["rope_dim"],
        v_head_dim=mla["value_dim"],
        n_routed_experts=moe["experts"],
        num_experts_per_tok=moe["top_k"],
        moe_intermediate_size=moe["width"],
        n_shared_experts=moe["shared_experts"],
        first_k_dense_replace=moe["dense_layers"],
        n_group=1,
        topk_group=1,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", type=json.loads)
    parser.add_argument("device", choices=["cpu", "cuda"])
    parser.add_argument("--compile", choices=["model", "layers"])
    parser.add_argument("--narrow-copy", action="store_true", help="a bfloat16 copy of the weights, and no autocast")
    options = parser.parse_args()
    device, train = options.device, options.workload["train"]
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(transformers_config(options.workload["model"]))
    working = weights = list(model.parameters())
    if options.narrow_copy:
        weights = [weight.detach().clone().requires_grad_() for weight in working]
        for weight in working:
            weight.data = weight.data.bfloat16()
    if options.compile == "model":
        model.compile()
    elif options.compile:
        for layer in model.model.layers:
            layer.compile()
        model.loss_function = torch.compile(model.loss_function)
    optimizer = torch.optim.AdamW(weights, lr=1e-4, fused=True)

    for step in range(1, train["steps"] + 1):
        tokens = torch.randint(model.config.vocab_size, (train["batch_size"], train["seq_len"]), device=device)
        with torch.autocast(device, torch.bfloat16, enabled=not options.narrow_copy):
            loss = model(input_ids=tokens, labels=tokens).loss
        loss.backward()
        if options.narrow_copy:
            for weight, copy in zip(weights, working, strict=True):
                weight.grad, copy.grad = copy.grad.float(), None
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if options.narrow_copy:
            with torch.no_grad():
                torch._foreach_copy_(working, weights)
        print(f"completed step: {step}, loss: {loss.item():.3f}", flush=True)


if __name__ == "__main__":
    main()
