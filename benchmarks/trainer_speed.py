"""Foveal beside transformers' Trainer, on the same model, rows and steps. docs/performance.md has the method."""

import json
import re
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import torch
import tyro
from turns import alone, in_turns, pass_turn
from workloads import Workload, prepare

import foveal
from foveal.configs.job import DType
from foveal.kernels.product import is_widened
from foveal.metrics.hardware import peak_flops, peak_memory
from foveal.parallel.world import local_device

LR = 2e-5


@dataclass(frozen=True)
class Job:
    folder: Path
    workload: Workload
    steps: int
    batch: int


@dataclass
class Result:
    dtype: DType
    tokens: list[int]
    seconds: list[float]
    losses: list[float]
    memory: int
    flops: float = 0  # needed arithmetic after the first step
    note: str = ""

    @property
    def speed(self) -> float:
        return sum(self.tokens[1:]) / sum(self.seconds[1:])

    def agrees_with(self, other: "Result") -> bool:
        # Rounding weights to bfloat16 hides much of the first updates, so two types agree only at the start.
        steps = slice(None if self.dtype == other.dtype else 1)
        return self.tokens == other.tokens and np.allclose(self.losses[steps], other.losses[steps], rtol=0.01)


def run_foveal(job: Job, options: dict[str, Any]) -> Result:
    """`options` are changes to the `finetune` recipe's `train` section."""
    config = foveal.recipe("finetune")
    config.out, config.model.path = tempfile.mkdtemp(dir=job.folder), str(job.folder / "model")
    config.model.freeze = ("vision", "language") if job.workload == "alignment" else ("vision",)
    config.data.path, config.data.shuffle = (str(job.folder / "data.json"),), False
    # One step more than is taken, since the last one saves. The rate stays constant, as on the other side.
    config.train = replace(config.train, steps=job.steps + 1, global_batch=job.batch, **options)
    config.optim.lr, config.optim.warmup_ratio, config.optim.min_lr_ratio = LR, 0.0, 1.0
    trainer = foveal.Trainer(config)
    lines = []
    for _ in range(job.steps):
        lines.append(trainer.step())
        pass_turn()
    tokens, seconds, losses = ([line[name] for line in lines] for name in ("tokens", "step_time", "loss"))
    rate = peak_flops(local_device(), trainer.model.dtype)
    flops = sum(line["mfu"] * line["step_time"] for line in lines[1:]) * rate
    split = {name[5:]: sum(line[name] for line in lines[1:]) for name in lines[0] if name.startswith("time_")}
    shares = ", ".join(f"{name} {value / sum(split.values()):.0%}" for name, value in split.items())
    note = f"{sum(line['supervised_tokens'] for line in lines) / sum(tokens):.0%} supervised; time: {shares}"
    return Result(config.train.dtype, tokens, seconds, losses, peak_memory(local_device()), flops, note)


def run_peer(job: Job, dtype: DType, micro_batch: int, liger: bool) -> Result:
    import transformers as hf

    folder, workload = job.folder, job.workload
    processor = hf.AutoProcessor.from_pretrained(folder / "model")
    model = hf.AutoModelForImageTextToText.from_pretrained(folder / "model", dtype=torch.float32)
    for name, parameter in model.named_parameters():
        is_projector = "projector" in name or "merger" in name
        parameter.requires_grad_(is_projector or (workload != "alignment" and not re.search("vision|visual", name)))
    header, end = processor.tokenizer.encode("<|im_start|>assistant\n"), processor.tokenizer.eos_token_id

    def collate(rows: list[dict[str, Any]]) -> Any:
        chats = [
            [{**turn, "content": [{"type": "text", "text": turn["content"]}]} for turn in r["messages"]] for r in rows
        ]
        for chat, row in zip(chats, rows, strict=True):
            chat[0]["content"][:0] = [{"type": "image", "image": path} for path in row["images"]]
        batch = processor.apply_chat_template(
            chats, tokenize=True, return_dict=True, return_tensors="pt", processor_kwargs={"padding": True}
        )
        batch["labels"] = torch.full_like(batch["input_ids"], -100)
        for labels, ids in zip(batch["labels"], batch["input_ids"].tolist(), strict=True):
            for start in range(len(header), len(ids)):
                if ids[start - len(header) : start] == header:
                    stop = ids.index(end, start) + 1
                    labels[start:stop] = torch.tensor(ids[start:stop])
        return batch

    starts, seconds, losses, tokens = [], [], [], []

    class Recorder(hf.TrainerCallback):
        def on_train_begin(self, *_: Any, **__: Any) -> None:
            starts.append(time.perf_counter())

        def on_log(self, _: Any, state: Any, __: Any, logs: dict[str, float], **___: Any) -> None:
            if "loss" in logs:
                seconds.append(time.perf_counter() - starts[-1])
                losses.append(logs["loss"])
                tokens.append(state.num_input_tokens_seen - sum(tokens))
                pass_turn()
                starts.append(time.perf_counter())

    on_gpu = torch.cuda.is_available()
    arguments = hf.TrainingArguments(
        str(folder / "peer"),
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=job.batch // micro_batch,
        max_steps=job.steps,
        learning_rate=LR,
        lr_scheduler_type="constant",
        bf16=dtype == "bfloat16",
        use_liger_kernel=liger,
        use_cpu=not on_gpu,
        dataloader_num_workers=4 * on_gpu,
        train_sampling_strategy="sequential",
        include_num_input_tokens_seen="non_padding",
        remove_unused_columns=False,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    rows = json.loads((folder / "data.json").read_text())
    trainer = hf.Trainer(model, arguments, collate, rows, callbacks=[Recorder()])
    trainer.remove_callback(hf.PrinterCallback)
    trainer.train()
    return Result(dtype, tokens, seconds, losses, peak_memory(local_device()))


@contextmanager
def prepared(workload: Workload, rows: int) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as name:
        alone(prepare, Path(name), workload, rows, torch.cuda.is_available())
        yield Path(name)


def main(
    workload: Workload = "reference",
    steps: int = 3,
    batch: int = 16,
    dtypes: tuple[DType, ...] = ("bfloat16",),
    compile: tuple[bool, ...] = (False, True),
    micro_tokens: int | None = None,
    peer_dtype: DType | None = None,
    micro_batches: tuple[int, ...] | None = None,
    take_turns: bool = False,
) -> None:
    """Print a table, and exit with 1 if the two sides' tokens or losses differ.

    Args:
        workload: Instruction tuning, the same with only the projector training, or a Qwen3-VL on mixed resolutions.
        steps: Steps on each side; the first is not timed.
        batch: Samples in a step.
        dtypes: Foveal runs with each of these as --train.dtype,
        compile: and with each of these as --train.compile.
        micro_tokens: Foveal's --train.micro-tokens.
        peer_dtype: By default bfloat16, but float32 on a CPU without bfloat16, where that is by far its best.
        micro_batches: The peer runs once with each of these. By default 1 and 2 on a CPU, and 4 to 16 on a GPU.
        take_turns: Alternate the sides step by step, for a machine whose speed drifts. They must all fit in memory.
    """
    device = local_device()
    on_gpu, peer_dtype = (
        device.type == "cuda",
        peer_dtype or ("float32" if is_widened(torch.bfloat16, device) else "bfloat16"),
    )
    sizes = ((4, 8, 16) if on_gpu else (1, 2)) if micro_batches is None else micro_batches
    ours, peers = {}, {}
    with prepared(workload, steps * batch) as folder:
        job = Job(folder, workload, steps, batch)
        for dtype, compiled in product(dtypes, compile):
            options = {"dtype": dtype, "compile": compiled, "micro_tokens": micro_tokens}
            ours[f"Foveal, {dtype}{', compiled' * compiled}"] = partial(run_foveal, job, options)
        for size, liger in product(sizes, (False, True) if on_gpu and find_spec("liger_kernel") else (False,)):
            label = f"Trainer{' with Liger' * liger}, {peer_dtype}, micro-batch {size}"
            peers[label] = partial(run_peer, job, peer_dtype, size, liger)
        sides = ours | peers
        results = in_turns(sides) if take_turns else {label: alone(side) for label, side in sides.items()}
    ours, peers = ({label: results[label] for label in group} for group in (ours, peers))
    first, rate = next(iter(ours.values())), peak_flops(device, getattr(torch, dtypes[0]), seconds=3.0)
    best = max(peers.values(), key=lambda peer: peer.speed, default=first)
    print(f"{sum(first.tokens) / steps / batch:.0f} tokens a sample, {first.note}")
    print(f"A matrix product runs at {rate / 1e9:.0f} GFLOP/s\n")
    print("| | tokens/s | ratio (range over steps) | share of that rate | peak memory | losses |\n" + "|---" * 6 + "|")
    for label, result in (peers | ours).items():
        share, losses = first.flops / sum(result.seconds[1:]) / rate, ", ".join(f"{x:.3f}" for x in result.losses)
        by_step = [theirs / own for theirs, own in zip(best.seconds[1:], result.seconds[1:], strict=True)]
        ratio = f"{result.speed / best.speed:.2f}× ({min(by_step):.2f} to {max(by_step):.2f})"
        speed = f"{result.speed:.0f} | {ratio} | {share:.0%}"
        print(f"| {label} | {speed} | {result.memory / 2**30:.2f} GiB | {losses} |")
    if not all(mine.agrees_with(peer) for mine, peer in product(ours.values(), peers.values())):
        sys.exit("The two sides did not do the same work.")


if __name__ == "__main__":
    tyro.cli(main)
