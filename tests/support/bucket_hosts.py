"""One of two hosts that save to a bucket under odd names. As on a TPU pod, the first host is not JAX's process 0."""

import sys
from contextlib import nullcontext

import jax
from hypothesis import given, settings
from saved_states import ODD_PARTS, odd_names, save_prune_and_read

from llmtrain.trainer.cluster.hosts import Hosts
from llmtrain.trainer.cluster.join import Address, join
from llmtrain.trainer.runtime.devices import simulate_devices
from llmtrain.trainer.store.run_folder import RunFolder

joined = join(Address(sys.argv[1], 2, int(sys.argv[2])), 60)
simulate_devices(2)
joined.client.wait_at_barrier("all have read", 60_000)
joined.client.key_value_delete("llmtrain/round/")
joined.client.wait_at_barrier("all have cleared", 60_000)
hosts = Hosts(joined.client, 1 - joined.index, 2)
assert hosts.is_first == (jax.process_index() == 1)

names = ["".join(ODD_PARTS), "run?", "*"]
settings(derandomize=True, database=None, max_examples=4)(given(odd_names())(lambda name: names.append(name)))()
for name in hosts.from_first(sorted(set(names))):
    folder = RunFolder(f"gs://bucket/{name}/run")
    with folder.locked() if hosts.is_first else nullcontext():
        save_prune_and_read(folder, hosts)
        hosts.gather()
print(len(set(names)), "folders")
