"""ParamFactory, shapes and names in the layout that Hugging Face transformers reads and writes."""
