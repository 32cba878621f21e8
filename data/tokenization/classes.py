"""The tokenizer classes of transformers 5. Each keeps tokenizer.json's vocabulary and brings its own pipeline."""

from collections.abc import Callable
from typing import NamedTuple

from llmtrain.data.tokenization.files import SETTINGS, Json, TokenizerFiles

SPACE = "\N{LOWER ONE EIGHTH BLOCK}"  # SentencePiece's spelling of a space
END_OF_TEXT = "<|endoftext|>"
NFC = {"type": "NFC"}
QWEN2_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
QWEN3_5_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)


class Pipeline(NamedTuple):
    normalizer: Json | None
    pre_tokenizer: Json
    decoder: Json
    byte_fallback: bool = False


class TokenizerClass(NamedTuple):
    default_tokens: dict[str, str | None]
    pipeline: Callable[[Json], Pipeline] | None = None  # takes tokenizer_config.json; None keeps the saved one
    uses_unk: bool = False  # otherwise a character outside the vocabulary is dropped
    resets_flags: bool = False  # whether its special tokens lose their flags, such as lstrip


def _byte_level(normalizer: Json | None = None, first: Json | None = None) -> Callable[[Json], Pipeline]:
    def pipeline(settings: Json) -> Pipeline:
        has_own_pattern = first is not None and first["type"] == "Split"
        as_bytes = {
            "type": "ByteLevel",
            "add_prefix_space": bool(settings.get("add_prefix_space")),
            "trim_offsets": True,
            "use_regex": not has_own_pattern,
        }
        pre_tokenizer = {"type": "Sequence", "pretokenizers": [first, as_bytes]} if first else as_bytes
        return Pipeline(normalizer, pre_tokenizer, as_bytes)

    return pipeline


def _split(pattern: str) -> Json:
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}


def _replace(old: str, new: str) -> Json:
    return {"type": "Replace", "pattern": {"String": old}, "content": new}


def _piece_decoder(strips_space: bool) -> Json:
    steps: list[Json] = [_replace(SPACE, " "), {"type": "ByteFallback"}, {"type": "Fuse"}]
    if strips_space:
        steps.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    return {"type": "Sequence", "decoders": steps}


def _llama(settings: Json) -> Pipeline:
    adds_space = settings.get("add_prefix_space") in (None, True)
    where = "always" if settings.get("legacy") else "first"
    spaces = {"type": "Metaspace", "replacement": SPACE, "prepend_scheme": where if adds_space else "never"}
    return Pipeline(None, spaces | {"split": False}, _piece_decoder(adds_space), byte_fallback=True)


def _code_llama(settings: Json) -> Pipeline:
    return _llama(settings | {"legacy": False})._replace(decoder=_piece_decoder(strips_space=True))


def _gemma(settings: Json) -> Pipeline:
    words = {"type": "Split", "pattern": {"String": " "}, "behavior": "MergedWithPrevious", "invert": False}
    return Pipeline(_replace(" ", SPACE), words, _piece_decoder(strips_space=False), byte_fallback=True)


def _tokens(**tokens: str | None) -> dict[str, str | None]:
    return {f"{role}_token": token for role, token in tokens.items()}


_GPT2 = _tokens(bos=END_OF_TEXT, eos=END_OF_TEXT, unk=END_OF_TEXT, pad=None)
_QWEN = _tokens(eos=END_OF_TEXT, unk=END_OF_TEXT, pad=END_OF_TEXT)
_LLAMA = _tokens(bos="<s>", eos="</s>", unk="<unk>")
_INFILL = _tokens(prefix=f"{SPACE}<PRE>", middle=f"{SPACE}<MID>", suffix=f"{SPACE}<SUF>", eot=f"{SPACE}<EOT>")
_GEMMA = _tokens(bos="<bos>", eos="<eos>", unk="<unk>", pad="<pad>", mask="<mask>")
_ROBERTA = _LLAMA | _tokens(sep="</s>", pad="<pad>", cls="<s>", mask="<mask>")
_COHERE = _tokens(bos="<BOS_TOKEN>", eos="<|END_OF_TURN_TOKEN|>", unk="<UNK>", sep="<SEP>", pad="<PAD>")
_COHERE |= _tokens(cls="<CLS>", mask="<MASK_TOKEN>")

AS_SAVED = "TokenizersBackend"
CLASSES = {
    AS_SAVED: TokenizerClass({}),
    "CodeGenTokenizer": TokenizerClass(_GPT2, _byte_level()),
    "CodeLlamaTokenizer": TokenizerClass(_LLAMA | _INFILL, _code_llama, uses_unk=True),
    "CohereTokenizer": TokenizerClass(_COHERE, _byte_level(NFC, {"type": "Digits", "individual_digits": True})),
    "GemmaTokenizer": TokenizerClass(_GEMMA, _gemma, uses_unk=True),
    "GPT2Tokenizer": TokenizerClass(_GPT2, _byte_level()),
    "GPTNeoXTokenizer": TokenizerClass(_GPT2 | _tokens(pad="<|padding|>"), _byte_level(NFC)),
    "LlamaTokenizer": TokenizerClass(_LLAMA, _llama),
    "Qwen2Tokenizer": TokenizerClass(_QWEN, _byte_level(NFC, _split(QWEN2_WORDS)), resets_flags=True),
    "Qwen3_5Tokenizer": TokenizerClass(_QWEN, _byte_level(NFC, _split(QWEN3_5_WORDS))),
    "RobertaTokenizer": TokenizerClass(_ROBERTA, _byte_level()),
    "T5Tokenizer": TokenizerClass(_tokens(eos="</s>", unk="<unk>", pad="<pad>")),
}

# For these values of config.json's model_type, the class applies whichever one the files name.
FORCED_BY_MODEL_TYPE = {
    AS_SAVED: "arctic beam ernie4_5 ernie4_5_moe flex_olmo fuyu glm glm4 glm4_moe glm4_moe_lite gpt_bigcode granite "
    "granitemoe granitemoehybrid granitemoeshared hyperclovax internlm2 internlm3 iquestcoder jamba kimi_linear "
    "mimo_v2_flash minicpm3 minimax_m2 ministral ministral3 mistral mistral3 mixtral modernbert modernbert-decoder "
    "nemotron olmo2 olmo3 olmo_hybrid persimmon phi3 phimoe stablelm",
    "Qwen2Tokenizer": "qwen2",
    "Qwen3_5Tokenizer": "qwen3_5 qwen3_5_moe qwen3_5_moe_text qwen4_exp",
}
# For these values of model_type, the class applies only if the files name no class.
DEFAULT_BY_MODEL_TYPE = {
    "CohereTokenizer": "cohere cohere2",
    "GemmaTokenizer": "gemma gemma2 gemma3 gemma3_text gemma3n gemma3n_text recurrent_gemma",
    "GPT2Tokenizer": "codegen dbrx gpt2 gpt_neo gptj jais2 opt phi starcoder2",
    "GPTNeoXTokenizer": "falcon_mamba gpt_neox mamba mamba2 mpt olmo olmoe rwkv xlstm",
    "Qwen2Tokenizer": "qwen2_moe qwen3 qwen3_moe qwen3_next",
    "Qwen3_5Tokenizer": "qwen3_5_text qwen4 qwen4_moe qwen4_moe_text qwen4_text",
    "RobertaTokenizer": "bart roberta",
    "T5Tokenizer": "t5",
}


def choose_class(files: TokenizerFiles) -> TokenizerClass:
    """The class that AutoTokenizer picks. A class that is not listed here takes tokenizer.json as it is."""
    settings, model = files.read_json(SETTINGS), files.read_json("config.json")
    named = str(settings.get("tokenizer_class") or model.get("tokenizer_class") or "").removesuffix("Fast")

    def by_model_type(table: dict[str, str]) -> str | None:
        return next((name for name, types in table.items() if model.get("model_type") in types.split()), None)

    if named == "LlamaTokenizer" and b'"ByteLevel"' in files.content:  # misnamed, as in DeepSeek's models
        named = AS_SAVED
    name = by_model_type(FORCED_BY_MODEL_TYPE) or named or by_model_type(DEFAULT_BY_MODEL_TYPE) or AS_SAVED
    return CLASSES.get(name, CLASSES[AS_SAVED])
