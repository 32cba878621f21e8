"""A plan for a job whose data need not be here."""

from llmtrain.presets.keys import data_keys
from llmtrain.presets.schema import SYNTHETIC, Config, DataConfig
from llmtrain.presets.traits import Tag
from llmtrain.trainer.plan.plan import Plan, make_plan


def plan_without_data(config: Config, devices: int, hosts: int = 1) -> Plan:
    """The step depends on the data only through the vocabulary, so the tokenizer is read only if it decides that."""
    tokenizer = {} if config.model.vocab_size else config.data.model_dump(include=data_keys(Tag.CHOOSES_TOKENIZER))
    data = DataConfig(path=SYNTHETIC, **tokenizer)
    return make_plan(config.model_copy(update={"data": data}), devices, hosts, "evaluate")
