"""A language model on endless, packed text, which survives losing hosts. It uses CUDA if any.

    ftd run --nproc-per-node 2 examples/streaming.py
    ftd run --in-place --nnodes 2:4 --rdzv-id sums --store /shared/runs examples/streaming.py

Run the second on each host. With --in-place, the others keep their processes when one comes or
goes. It also trains, unsupervised, under torchrun and plain python.
"""

import argparse
import os
import random

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from trainer_hooks import ElasticStream, supervise

CONTEXT = 32


class PackedText:
    """Stream `index` of `count`: its documents, joined and cut into sequences of one length."""

    def __init__(self, index, count):
        self.document, self.stride, self.leftover = index, count, b""

    def __iter__(self):
        while True:
            while len(self.leftover) <= CONTEXT:
                self.leftover += read_document(self.document)
                self.document += self.stride
            sequence, self.leftover = self.leftover[: CONTEXT + 1], self.leftover[CONTEXT:]
            yield torch.tensor(list(sequence))

    # Without these two, a restart would read the stream again up to its position.
    def state_dict(self):
        return {"document": self.document, "leftover": self.leftover}

    def load_state_dict(self, state):
        self.document, self.leftover = state["document"], state["leftover"]


def read_document(number):
    """Stands in for a file or a row of a table."""
    first, second = random.Random(number).choices(range(10), k=2)
    return f"{first} plus {second} is {first + second}.\n".encode()


class Model(nn.Module):
    def __init__(self, width=64):
        super().__init__()
        self.embedding, self.head = nn.Embedding(128, width), nn.Linear(width, 128)
        self.recurrent = nn.GRU(width, width, batch_first=True)

    def forward(self, tokens):
        logits = self.head(self.recurrent(self.embedding(tokens[:, :-1]))[0])
        return nn.functional.cross_entropy(logits.mT, tokens[:, 1:])


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--steps", type=int, default=2000)
    args = parser.parse_args()

    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.cuda.set_device(device)
    if "RANK" in os.environ:
        # With gloo beside NCCL, the ranks agree on each step without waiting for their GPUs.
        dist.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo")

    torch.manual_seed(0)
    network = Model().to(device)
    model = DistributedDataParallel(network) if dist.is_initialized() else network
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    data = ElasticStream(
        PackedText, streams=8, global_batch=32, micro_batch=16, shuffle=True, num_workers=1
    )

    with supervise({"model": model, "optimizer": optimizer, "data": data}) as run:
        for step in run.steps(args.steps):
            with run.attempt():  # with --in-place, a peer's fault leaves this block
                for tokens, weight in run.micro_batches():
                    (model(tokens.to(device)) * weight).backward()
                optimizer.step()
                optimizer.zero_grad()
            if run.spoilt:  # the step is undone, and comes again
                continue

            if run.rank == 0 and (step + 1) % 50 == 0:  # any process may become rank 0
                with run.phase("eval"), torch.no_grad():
                    text = b"".join(read_document(f"test {number}") for number in range(20))
                    loss = network(torch.tensor([list(text)], device=device))
                print(f"step {step + 1}: loss {loss:.3f}")

    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
