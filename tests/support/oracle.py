"""Real transformers, as a process that answers one JSON request a line. `make oracle` makes its environment."""

import json
import sys

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer


def load(folder):
    model, report = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not any(report.values()), report
    return model


def make(folder, fields):
    """Norms and biases are random too, so that a misplaced one shows."""
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**fields))
    for name, value in model.state_dict().items():
        value.normal_(1.0 if "norm" in name else 0.0, 0.2)
    model.save_pretrained(folder, max_shard_size="40KB")


def logits(folder, ids):
    return load(folder)(torch.tensor(ids)).logits.tolist()


def gradients(folder, ids, to):
    """The loss. Its gradients are saved as the weights of a model."""
    model, ids = load(folder), torch.tensor(ids)
    loss = model(ids, labels=ids).loss
    loss.backward()
    for weight in model.parameters():
        weight.data = weight.grad
    model.save_pretrained(to)
    return loss.item()


def train(folder, batches, rates):
    model, losses = load(folder), []
    groups = [
        {
            "params": [weight for name, weight in model.named_parameters() if ("norm" in name) == norms],
            "weight_decay": decay,
        }
        for norms, decay in ((True, 0.0), (False, 0.1))
    ]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95), eps=1e-8)
    for ids, rate in zip(torch.tensor(batches), rates, strict=True):
        for group in optimizer.param_groups:
            group["lr"] = rate
        optimizer.zero_grad()
        loss = model(ids, labels=ids).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        losses.append(loss.item())
    return losses


def text_loss(folder, texts, length):
    """The mean loss and the count of tokens, with each document marked and cut into pieces."""
    model, tokenizer, total, tokens = load(folder), AutoTokenizer.from_pretrained(folder), 0.0, 0
    for text in texts:
        ids = [tokenizer.bos_token_id, *tokenizer.encode(text, add_special_tokens=False), tokenizer.eos_token_id]
        for start in range(0, len(ids) - 1, length):
            piece = torch.tensor([ids[start : start + length + 1]])
            total += model(piece, labels=piece).loss.item() * (piece.numel() - 1)
            tokens += piece.numel() - 1
    return total / tokens, tokens


def generate(folder, prompt, count):
    inputs = AutoTokenizer.from_pretrained(folder)(prompt, return_tensors="pt")
    return load(folder).generate(**inputs, max_new_tokens=count, do_sample=False)[0].tolist()


def tokenize(folder, texts):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    ids = tokenizer(texts, add_special_tokens=False)["input_ids"]
    return {
        "ids": ids,
        "texts": [tokenizer.backend_tokenizer.decode(each) for each in ids],
        "vocab_size": max(tokenizer.get_vocab().values()) + 1,
        "bos": tokenizer.bos_token_id,
        "eos": tokenizer.eos_token_id,
        "chat_template": tokenizer.chat_template,
    }


def rotary_scores(fields, q, k, positions):
    """DeepSeek-V3's scaled scores between rotary parts, which are [1, 1, length, size]."""
    from transformers.models.deepseek_v3 import modeling_deepseek_v3 as deepseek

    config, q, k = AutoConfig.for_model(**fields), torch.tensor(q), torch.tensor(k)
    q, k = deepseek.apply_rotary_pos_emb(q, k, *deepseek.DeepseekV3RotaryEmbedding(config)(q, torch.tensor(positions)))
    return (q @ k.mT * deepseek.DeepseekV3Attention(config, 0).scaling)[0, 0].tolist()


if __name__ == "__main__":
    torch.set_num_threads(1)
    transformers.logging.disable_progress_bar()
    answers, sys.stdout = sys.stdout, sys.stderr
    for line in sys.stdin:
        name, arguments = json.loads(line)
        try:
            answer = {"result": globals()[name](*arguments)}
        except Exception as error:
            answer = {"error": repr(error)}
        print(json.dumps(answer), file=answers, flush=True)
