"""Start two ranks with Lightning, and write what each one's loaders and frameworks deliver to <folder>/<rank>.json."""

import itertools
import json
import os
import sys
import warnings
from pathlib import Path

import accelerate
import lightning
import torch
import torch.distributed as dist
from torch.utils import data

import gpufeed
from gpufeed import Pipeline
from gpufeed.base.launchers import place
from tests.support.pipelines import FIELDS, array_source, augmentations, indices_of, loader_for
from tests.support.training import Recorder, trainer

warnings.simplefilter("ignore")
folder = Path(sys.argv[1])
seen = {"length before the group": len(gpufeed.DataLoader(range(8), shard="even"))}
fabric = lightning.Fabric(accelerator="cpu", devices=2, strategy="ddp")
fabric.launch()
rank, seen["place"] = dist.get_rank(), place()
torch.manual_seed(rank)  # shards must agree without a shared global seed
pipeline = Pipeline(array_source(21), augmentations(), output=FIELDS)

for shard in ("exact", "even"):
    loader = gpufeed.DataLoader(pipeline, 5, shuffle=True, shard=shard)
    if rank == 0:
        next(iter(loader))
    epochs = [list(loader) for _ in range(2)]
    seen[shard] = {"length": len(loader), "batches": len(epochs[0]), "epochs": [indices_of(one) for one in epochs]}

weights = [0.0] * 10 + [1.0] * 11
sampler = data.WeightedRandomSampler(weights, 11, replacement=False)
seen["weighted"] = indices_of(gpufeed.DataLoader(pipeline, 4, sampler=sampler, shard="exact"))
seen["draws"] = next(iter(gpufeed.DataLoader(pipeline, 4, sampler=[0] * 8, shard="even")))[0].sum((1, 2, 3)).tolist()
seen["skipping"] = len(list(loader_for("dali", folder / "damaged", batch_size=1, shard="even", on_error="skip")))

loader, resumed = (gpufeed.DataLoader(pipeline, 3, shuffle=True, shard="even") for _ in range(2))
batches = iter(loader)
list(itertools.islice(batches, 2))
state = [loader.state_dict()]
dist.broadcast_object_list(state)
resumed.load_state_dict(state[0])
seen["resumes"] = repr(list(resumed)) == repr(list(batches))

pipeline = Pipeline(array_source(), augmentations(), output=FIELDS)
for name, shard in (("lightning", None), ("lightning-shard", "even")):
    model = Recorder()
    runner = trainer(folder, max_epochs=2, strategy="ddp", devices=2, use_distributed_sampler=not shard)
    runner.fit(model, gpufeed.DataLoader(pipeline, 4, shuffle=True, shard=shard))
    seen[name] = {"epochs": model.epochs, "engine": runner.train_dataloader.explain().engine}
predicted = trainer(folder, strategy="ddp", devices=2).predict(Recorder(), gpufeed.DataLoader(pipeline, 4))
seen["predict"] = torch.cat(predicted).tolist()

wrapped = fabric.setup_dataloaders(gpufeed.DataLoader(pipeline, 4, shuffle=True))
seen["fabric"] = {"epochs": [indices_of(wrapped) for _ in range(2)], "engine": wrapped._dataloader.explain().engine}

os.environ.update(RANK=str(rank), WORLD_SIZE="2")  # which accelerate reads
accelerator = accelerate.Accelerator(cpu=True)
seen["accelerate"] = indices_of(accelerator.prepare(gpufeed.DataLoader(pipeline, 1, shuffle=True)))
own = gpufeed.DataLoader(pipeline, 4, shuffle=True, shard="even", device=accelerator.device)
accelerator.register_for_checkpointing(own)
seen["accelerate-shard"] = indices_of(own)

(folder / f"{rank}.json").write_text(json.dumps(seen))
dist.barrier()
