"""A run keeps a copy of its tokenizer, so that it does not depend on the folder or hub model that it came from."""

from llmtrain.data.tokenization.tokenizer import HuggingFaceTokenizer, Tokenizer, load_tokenizer
from llmtrain.presets.errors import naming
from llmtrain.presets.hub import ModelFiles, model_location
from llmtrain.presets.schema import Config
from llmtrain.trainer.store.record import read_record
from llmtrain.trainer.store.run_folder import RunFolder
from llmtrain.trainer.store.run_reference import find_run

FOLDER = "tokenizer"


def has_tokenizer(folder: RunFolder) -> bool:
    return (folder.path / FOLDER / "tokenizer.json").exists()


def tokenizer_for(config: Config) -> tuple[str, Tokenizer]:
    """The name to record, and the tokenizer. The copy in the run, or in the one that it begins from, comes first."""
    name = config.data.tokenizer or "bytes"
    if name == "bytes":
        return name, load_tokenizer(config.data)
    for source in filter(None, (config.run.dir, config.run.parent, config.model.init_from)):
        run = find_run(source)
        record = read_record(run.folder) if run else None
        if not run or not record:
            continue
        recorded = record.config["data"]["tokenizer"]
        if model_location(name, recorded) == recorded and run.folder.has_trained() and has_tokenizer(run.folder):
            copy = run.folder.path / FOLDER
            return recorded, HuggingFaceTokenizer(ModelFiles(str(copy), copy), config.data)
    return model_location(name), load_tokenizer(config.data)


def save_tokenizer(files: dict[str, bytes], folder: RunFolder) -> None:
    copy = folder.path / FOLDER
    for stale in [path for path in copy.glob("*") if path.name not in files]:
        stale.unlink()
    for name in sorted(files, key=lambda name: name == "tokenizer.json"):  # last, as it marks the copy as whole
        path = copy / name
        if not path.exists() or path.read_bytes() != files[name]:
            copy.mkdir(parents=True, exist_ok=True)
            with naming(path):
                path.write_bytes(files[name])
