# Llama 2 at its published size of 7B parameters.
model:
  name: llama2-7b
  vocab_size: 32000
  layers: 32
  width: 4096
  mlp_width: 11008
  heads: 32
  max_length: 4096
  norm_eps: 1.0e-5
