"""Turns text into token ids, as the model's own tokenizer does."""
