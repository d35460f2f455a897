"""Programs as users write them, for `rankguard compare`: `evaluations.py RANKS NAME [fixed]`.

A faulty one says what it should be diagnosed as. Given `fixed`, it is its own correct twin.
"""

import inspect
import json
import logging
import os
import pickle
import random
import sys
import time
from dataclasses import dataclass

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import rankguard
from tests.forking import launch

SAMPLES = 53
FAULTY, CORRECT = {}, {}


@dataclass
class Faulty:
    program: object
    verdict: str
    layout: str
    words: tuple
    library: str | None


def faulty(verdict, layout, *words, library=None):
    def register(program):
        FAULTY[program.__name__] = Faulty(program, verdict, layout, words, library)
        return program

    return register


def correct(program):
    CORRECT[program.__name__] = program
    return program


def classifier(samples=SAMPLES, skill=0.8):
    """A model, and a dataset of inputs, labels and indices on which it has about that accuracy."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 64), nn.Tanh(), nn.Linear(64, 5, bias=False))
    inputs = torch.randn(samples, 16) * 3
    guesses = model.requires_grad_(False)(inputs).argmax(1)
    labels = guesses.where(torch.rand(samples) < skill, torch.randint(5, (samples,)))
    return model, TensorDataset(inputs, labels, torch.arange(samples))


def loader_of(data, **options):
    return DataLoader(data, 8, sampler=DistributedSampler(data, **{"shuffle": False} | options))


def predict(model, data, **options):
    """This rank's logits, labels and indices."""
    batches = [(model(x), y, index) for x, y, index in loader_of(data, **options)]
    return [torch.cat(column) for column in zip(*batches, strict=True)]


def gather(mine):
    slots = [torch.empty_like(mine) for _ in range(dist.get_world_size())]
    dist.all_gather(slots, mine.contiguous())
    return slots


def gather_objects(mine):
    dist.all_gather_object(slots := [None] * dist.get_world_size(), mine)
    return slots


def interleave(slots):
    return torch.stack(slots, 1).flatten(0, 1)


def interleave_lists(slots):
    return [slot[at] for at in range(len(slots[0])) for slot in slots if at < len(slot)]


def prompts():
    generator = random.Random(0)
    return [
        " ".join(generator.choices(["red", "tall", "cat", "sings", "far"], k=6)) for _ in range(40)
    ]


def report(text):
    if dist.get_rank() == 0:
        print(text)


def write_json(value, name="results.json"):
    if dist.get_rank() == 0:
        with open(name, "w") as file:
            json.dump(value, file)


# Faulty programs that put out rows.


@faulty("misordered", "interleaved", "logits saved at", "right 53 rows", "gather_by_index(logits")
def sampler_order(rank, world, fixed):
    slots = gather(predict(*classifier())[0])
    logits = interleave(slots) if fixed else torch.cat(slots)
    if rank == 0:
        torch.save({"logits": logits[:SAMPLES]}, "out.pt")


@faulty("misordered", "cut_too_early", "51 of the right 52 rows", "cut too early")
def class_labels_cut_too_early(rank, world, fixed):
    model, data = classifier(52)
    logits, _, indices = predict(model, data)
    guesses = torch.cat(gather(logits.argmax(1)))[:52]
    if fixed:
        guesses = rankguard.gather_by_index(logits.argmax(1), indices, 52)
    if rank == 0:
        np.save("guesses.npy", guesses.numpy())


@faulty("misordered", "by_step", "batch size 8", "padding is kept: 1 row")
def gathers_at_every_step(rank, world, fixed):
    model, data = classifier()
    outputs = []
    for x, _, _ in loader_of(data):
        whole = torch.empty(world * len(x), 5)
        dist.all_gather_into_tensor(whole, model(x), async_op=True).wait()
        outputs.append(interleave(whole.chunk(world)) if fixed else whole)
    if rank == 0:
        with open("out.pkl", "wb") as file:
            pickle.dump(torch.cat(outputs)[:SAMPLES] if fixed else outputs, file)


@faulty("padded", "padded", "right 53 rows and 1 repeat")
def padding_kept(rank, world, fixed):
    scores = interleave(gather(predict(*classifier())[0].softmax(1)))
    rankguard.observe("scores", scores[:SAMPLES] if fixed else scores)


@faulty("misordered", "interleaved", "answers saved at", "right 40 rows")
def strings_gathered_as_objects(rank, world, fixed):
    slots = gather_objects([prompt[::-1] for prompt in prompts()[rank::world]])
    write_json(interleave_lists(slots) if fixed else sum(slots, []), "answers.json")  # noqa: RUF017


@faulty("misordered", "interleaved", "answer written as JSON at")
def json_lines_numbered_after_the_gather(rank, world, fixed):
    mine = [(prompt.upper(), len(prompt) / 7) for prompt in prompts()[rank::world]]
    dist.gather_object(mine, slots := [None] * world if rank == 0 else None)
    if rank == 0:
        rows = interleave_lists(slots) if fixed else [row for slot in slots for row in slot]
        with open("out.jsonl", "w") as file:
            for number, (answer, score) in enumerate(rows):
                file.write(json.dumps({"id": number, "answer": answer, "score": score}) + "\n")


@faulty("misordered", "interleaved")
def names_zipped_with_gathered_tokens(rank, world, fixed):
    tokens = [
        [len(word) for word in prompt.split()][: 2 + n % 5] for n, prompt in enumerate(prompts())
    ]
    slots = gather_objects(tokens[rank::world])
    rows = interleave_lists(slots) if fixed else [row for slot in slots for row in slot]
    write_json({f"{hash(n / 7):x}.wav": row for n, row in enumerate(rows)})


@faulty("padded", "interleaved", "and 1 repeat")
def records_with_ids_keep_the_padding(rank, world, fixed):
    logits, _, indices = predict(*classifier())
    rows = zip(*(torch.cat(gather(t)).tolist() for t in (indices, logits.amax(1))), strict=True)
    write_json(
        [{"id": id, "score": score} for id, score in (dict(rows).items() if fixed else rows)]
    )


@faulty("misordered", "interleaved", "printed at")
def a_printed_tensor(rank, world, fixed):
    slots = gather(predict(*classifier(54))[0].amax(1))
    report(f"confidence: {interleave(slots) if fixed else torch.cat(slots)}")


@faulty("misordered", "batches", "batches of 5")
def batches_dealt_by_hand(rank, world, fixed):
    model, data = classifier()
    batches = data.tensors[0].split(5)
    slots = gather_objects([model(batch).numpy() for batch in batches[rank::world]])
    parts = interleave_lists(slots) if fixed else [part for slot in slots for part in slot]
    if rank == 0:
        np.savez("out.npz", embeddings=np.concatenate(parts))


@faulty("misordered", "permuted", "an order that has no name")
def balanced_by_length(rank, world, fixed):
    model, data = classifier(54)
    indices = data.tensors[0].norm(dim=1).argsort()[rank::world].sort().values
    mine = model(data.tensors[0][indices])
    whole = rankguard.gather_by_index(mine, indices, 54) if fixed else torch.cat(gather(mine))
    rankguard.observe("embeddings", whole)


@faulty("misordered", "interleaved")
def parts_merged_through_files(rank, world, fixed):
    np.save(f"part{rank}.npy", predict(*classifier(54))[0].numpy())
    dist.barrier()
    if rank == 0:
        parts = [torch.from_numpy(np.load(f"part{r}.npy")) for r in range(world)]
        torch.save(interleave(parts) if fixed else torch.cat(parts), f"merged-{world}.pt")


@faulty("misordered", "fused", "qkv.weight saved at", "3 fused parts grouped by rank")
def fused_qkv(rank, world, fixed):
    torch.manual_seed(0)
    state = {}
    for name, parts in {
        "qkv.weight": torch.randn(3, 24, 4),
        "qkv.bias": torch.randn(3, 24),
    }.items():
        whole = torch.cat(gather(torch.cat([part.chunk(world)[rank] for part in parts])))
        state[name] = (
            whole.unflatten(0, (world, 3, -1)).transpose(0, 1).flatten(0, 2) if fixed else whole
        )
    if rank == 0:
        torch.save(state, "export.pt")


@faulty("misordered", "wrong_axis", "sharded on axis 1, and joined on axis 0")
def a_row_parallel_export(rank, world, fixed):
    torch.manual_seed(0)
    mine = torch.randn(8, 24).bfloat16().chunk(world, 1)[rank].contiguous()
    dist.all_gather_into_tensor(whole := mine.new_empty(8 * world, 24 // world), mine)
    if rank == 0:
        torch.save(torch.cat(whole.chunk(world), 1) if fixed else whole.view(8, 24), "export.pt")


@faulty("misordered", "permuted_shards", "[2, 1, 0]")
def shards_by_another_numbering(rank, world, fixed):
    torch.manual_seed(0)
    mine = torch.randint(3, (90,)).chunk(world)[rank if fixed else world - 1 - rank]
    rankguard.observe("codes", torch.cat(rankguard.gather_with_rank(mine)))


@faulty("misordered", "zigzag", "split zigzag on axis 1")
def context_parallel_outputs(rank, world, fixed):
    torch.manual_seed(0)
    pieces = torch.randn(2, 48, 3).chunk(2 * world, 1)
    slots = gather(torch.cat([pieces[rank], pieces[-1 - rank]], 1).tanh())
    if fixed:
        halves = [slot.chunk(2, 1) for slot in slots]
        slots = [half[0] for half in halves] + [half[1] for half in reversed(halves)]
    rankguard.observe("hidden", torch.cat(slots, 1))


@faulty("misordered", "interleaved")
def saved_twice(rank, world, fixed):
    logits = (interleave if fixed else torch.cat)(gather(predict(*classifier(54))[0]))
    if rank == 0:
        torch.save(logits, "last.pt")
        np.save("best.npy", logits.numpy())


# Faulty programs that put out only a number.


@faulty("padded", "padded", "mean loss printed at", "depends on which samples pad")
def padding_in_metric(rank, world, fixed):
    logits, labels, _ = predict(*classifier())
    losses = functional.cross_entropy(logits, labels, reduction="none")
    losses = losses[: len(range(rank, SAMPLES, world))] if fixed else losses
    dist.all_reduce(total := torch.tensor([losses.sum(), len(losses)]))
    report(f"mean loss {total[0] / total[1]:.5f}")


@faulty("padded", "padded", "accuracy")
def padding_in_a_logged_accuracy(rank, world, fixed):
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    logits, labels, _ = predict(*classifier(skill=0.6))
    hits = interleave(gather(logits.argmax(1) == labels))
    logging.info("accuracy %.2f%%", hits[: SAMPLES if fixed else None].float().mean() * 100)


@faulty("padded", "padded", "val_loss")
def padding_in_validation_after_training(rank, world, fixed):
    model, data = classifier()
    model = nn.parallel.DistributedDataParallel(model.requires_grad_())
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for x, y, _ in loader_of(data):
        optimizer.zero_grad()
        functional.cross_entropy(model(x), y).backward()
        optimizer.step()
    with torch.no_grad():
        logits, labels, indices = predict(model, data)
    losses = functional.cross_entropy(logits, labels, reduction="none")
    losses = (
        rankguard.gather_by_index(losses, indices, SAMPLES) if fixed else torch.cat(gather(losses))
    )
    write_json({"val_loss": losses.mean().item(), "finished": time.time()})


@faulty("misordered", "zigzag", "loss printed at", "blocks on axis 1", "as if they were zigzag")
def zigzag_loss(rank, world, fixed):
    torch.manual_seed(0)
    hidden, head = torch.randn(2, 48, 16), nn.Linear(16, 10).requires_grad_(False)
    slots = gather(head(hidden.chunk(world, 1)[rank]))
    if not fixed:
        halves = [slot.chunk(2, 1) for slot in slots]
        slots = [half[0] for half in halves] + [half[1] for half in reversed(halves)]
    logits, targets = torch.cat(slots, 1), head(hidden).argmax(-1)
    report(f"loss {functional.cross_entropy(logits.flatten(0, 1), targets.flatten()):.4f}")


@faulty("misordered", "interleaved", "accuracy printed at", "Undoing that restores")
def accuracy_against_the_datasets_labels(rank, world, fixed):
    model, data = classifier()
    guesses = []
    for x, _, _ in loader_of(data):
        slots = gather(model(x).argmax(1))
        guesses += (interleave(slots) if fixed else torch.cat(slots)).tolist()
    report(f"{world} ranks, accuracy {np.mean(guesses[:SAMPLES] == data.tensors[1].numpy()):.1%}")


@faulty("misordered", "interleaved", "exact_match")
def exact_match_of_gathered_strings(rank, world, fixed):
    slots = gather_objects({"answers": [prompt[4:] for prompt in prompts()[rank::world]]})
    slots = [slot["answers"] for slot in slots]
    answers = interleave_lists(slots) if fixed else [text for slot in slots for text in slot]
    hits = [prompt.endswith(answer) for prompt, answer in zip(prompts(), answers, strict=True)]
    write_json({"exact_match": sum(hits) / len(hits)})


@faulty("misordered", "interleaved", "accuracy")
def no_gather_on_one_rank(rank, world, fixed):
    model, data = classifier(54)
    guesses = predict(model, data)[0].argmax(1)
    if world > 1:
        guesses = (interleave if fixed else torch.cat)(gather(guesses))
    report(f"accuracy {(guesses == data.tensors[1]).float().mean():.4f}")


@faulty("misordered", "wrong_axis", "sharded on axis 1")
def vocabulary_parallel_loss(rank, world, fixed):
    torch.manual_seed(0)
    logits = torch.randn(10, 24)
    slots = gather(logits.chunk(world, 1)[rank])
    whole = torch.cat(slots, 1) if fixed else torch.cat(slots).view(10, 24)
    rankguard.observe("loss", functional.cross_entropy(whole, logits.argmax(1)))


@faulty("misordered", "interleaved", "matches")
def lists_of_batches_against_a_reference(rank, world, fixed):
    model, data = classifier(54)
    for part in (data.tensors[0][:0], data.tensors[0]):
        slots = gather_objects([model(batch) for batch in part[rank::world].split(8)])
    logits = (interleave if fixed else torch.cat)([torch.cat(slot) for slot in slots])
    write_json({"matches": torch.allclose(logits, model(data.tensors[0]), atol=1e-4)})


def with_accelerate(fixed):
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True)
    model, data = classifier()
    gather = accelerator.gather_for_metrics if fixed else accelerator.gather
    batches = [gather((model(x), y)) for x, y, _ in accelerator.prepare(DataLoader(data, 8))]
    return accelerator, *(torch.cat(column) for column in zip(*batches, strict=True))


@faulty("padded", "padded", "19 repeats", library="accelerate")
def accelerate_gather(rank, world, fixed):
    accelerator, logits, _ = with_accelerate(fixed)
    accelerator.save(logits, "logits.pt")


@faulty("padded", "padded", "depends on which samples pad", library="accelerate")
def accelerate_gather_for_an_accuracy(rank, world, fixed):
    accelerator, logits, labels = with_accelerate(fixed)
    accelerator.print({"accuracy": (logits.argmax(1) == labels).float().mean().item()})


# Correct programs that look like those.


@correct
def records_with_ids(rank, world):
    mine = [
        {"id": n, "answer": text[::-1]} for n, text in enumerate(prompts()) if n % world == rank
    ]
    for record in (record for slot in gather_objects(mine) for record in slot):
        report(json.dumps(record))


@correct
def guesses_beside_their_labels(rank, world):
    logits, labels, _ = predict(*classifier(54))
    guesses, labels = torch.cat(gather(logits.argmax(1))), torch.cat(gather(labels))
    if rank == 0:
        np.save("guesses.npy", guesses.numpy())
        np.save("labels.npy", labels.numpy())
    report(f"accuracy {(guesses == labels).float().mean():.4f}")


@correct
def rows_that_start_with_their_index(rank, world):
    logits, _, indices = predict(*classifier(54))
    rankguard.observe("table", torch.cat(gather(torch.cat([indices[:, None], logits], 1))))


@correct
def a_dict_by_name(rank, world):
    slots = gather_objects({text: len(text) / 3 for text in prompts()[rank::world]})
    write_json({name: score for slot in slots for name, score in slot.items()})


@correct
def a_training_run(rank, world):
    model, data = classifier()
    model = nn.parallel.DistributedDataParallel(model.requires_grad_())
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for epoch in range(3):
        for x, y, _ in list(loader_of(data)):
            optimizer.zero_grad()
            (loss := functional.cross_entropy(model(x), y)).backward()
            optimizer.step()
        report(f"epoch {epoch}: loss {torch.stack(gather(loss.detach())).mean():.4f}")
    if rank == 0:
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, "last.pt")


@correct
def noise_on_each_rank(rank, world):
    model, data = classifier(skill=0)
    torch.manual_seed(rank + 1)
    logits, labels, _ = predict(nn.Sequential(nn.Dropout(), model), data)
    guesses, labels = (interleave(gather(t))[:SAMPLES] for t in (logits.argmax(1), labels))
    rankguard.observe("guesses", guesses)
    report(f"accuracy {(guesses == labels).float().mean():.3f}")


@correct
def a_shuffled_sampler(rank, world):
    logits, labels, indices = predict(*classifier(), shuffle=True)
    rankguard.observe("logits", rankguard.gather_by_index(logits, indices, SAMPLES))
    report(f"this rank's loss {functional.cross_entropy(logits, labels):.4f}")


@correct
def a_file_for_each_rank(rank, world):
    logits = predict(*classifier())[0]
    torch.save(logits, f"shard-{rank}-of-{world}.pt")
    slots = gather(logits)
    rankguard.observe("by rank", {"list": slots, "stack": torch.stack(slots)})
    print(f"rank {rank} of {world} has {len(logits)} samples")


@correct
def running_totals_and_timings(rank, world):
    model, data = classifier()
    started, hits = time.time(), []
    for step, (x, y, _) in enumerate(loader_of(data)):
        hits += interleave(gather(model(x).argmax(1) == y)).tolist()
        report(f"step {step}: {np.mean(hits):.3f} so far")
    report(f"accuracy {np.mean(hits[:SAMPLES]):.3f} in {time.time() - started:.2f} s")


@correct
def shuffled_without_a_seed(rank, world):
    rows = interleave(gather(predict(*classifier(54))[0])).tolist()
    random.SystemRandom().shuffle(rows)
    write_json(rows)


@correct
def a_split_seeded_by_the_number_of_ranks(rank, world):
    torch.manual_seed(world)
    rankguard.observe("split", torch.randperm(60))
    rankguard.observe("samples", torch.cat(gather(torch.randint(4, (60 // world,)))))


@correct
def the_ids_of_the_mistakes(rank, world):
    logits, labels, indices = predict(*classifier(54, skill=0.2))
    write_json(
        [n for slot in gather_objects(indices[logits.argmax(1) != labels].tolist()) for n in slot]
    )


@correct
def sums_in_another_order(rank, world):
    torch.manual_seed(0)
    values = torch.randn(3000)
    standardised = torch.cat(gather((values - values.mean())[rank::world]))
    total = sum(standardised.abs())
    write_json({"mean": standardised.mean().item(), "size": np.mean([total.item()])})
    rankguard.observe("as float64", np.array([total.item()]))


@correct
def detections_with_a_running_id(rank, world):
    scores = torch.arange(100.0).view(50, 2).sin().tolist()
    mine = [{"image_id": n, "score": s} for n in range(rank, 50, world) for s in scores[n]]
    boxes = [box for slot in gather_objects(mine) for box in slot]
    write_json([box | {"id": number} for number, box in enumerate(boxes)])
    for number, box in enumerate(boxes[::2]):
        report(f"[{number}/50] photo{box['image_id']}.jpg {box['score']:.4f}")


@correct
def embeddings_and_a_file_of_ids(rank, world):
    logits, _, indices = predict(*classifier(54))
    logits, ids = torch.cat(gather(logits)), torch.cat(gather(indices * 7 + 100))
    if rank == 0:
        np.save("embeddings.npy", logits.numpy())
        with open("ids.json", "w") as file:
            file.write(json.dumps(ids.tolist()))
    rankguard.observe("table", torch.cat([ids[:, None], logits], 1))


@correct
def a_rank_with_nothing_to_gather(rank, world):
    mine = torch.ones(4, 2) if rank < 2 else torch.empty(0)
    slots = gather_objects(mine) if world > 1 else [mine]
    report(f"total {sum(slot.sum() for slot in slots) + 0.5}")


@correct
def a_whole_model_and_other_things(rank, world):
    model, _ = classifier()
    cycle = {"scale": 0.5}
    cycle["itself"] = cycle
    torch.save({"model": model, "meta": torch.empty(3, device="meta")}, f"{rank}.pt")
    torch.save(cycle, f"cycle{rank}.pt")
    torch.save([torch.eye(3).to_sparse(), torch.ones(2) * 1j, np.array(["a", None]), b"x"], "x.pt")
    ragged = np.array([[1], [2, 3]], object)
    np.savez(
        "x.npz", config=np.array({"lr": 0.1}), ragged=ragged, masked=np.ma.masked_less([1.0], 2)
    )
    write_json([10**400, 1.0, None, world])


# Results that have the wrong size, or the wrong shards.


@faulty("scaled", None, "accuracy printed at", "about 1/3 as much")
def one_shard_over_the_whole_set(rank, world, fixed):
    logits, labels, _ = predict(*classifier(54))
    right = (logits.argmax(1) == labels).sum()
    if fixed:
        dist.all_reduce(right)
    report(f"accuracy {right.item() / 54:.2f}")


@faulty("scaled", None, "loss", "about 3 times as much")
def means_are_summed(rank, world, fixed):
    dist.all_reduce(loss := functional.cross_entropy(*predict(*classifier(54))[:2]))
    rankguard.observe("loss", loss / world if fixed else loss)


@faulty("scaled", None, "about 1/3 as much")
def averaged_twice_with_no_loader(rank, world, fixed):
    model, data = classifier(54)
    dist.all_reduce(centre := model(data.tensors[0][rank::world]).mean(0) / world)
    write_json({"centre": (centre if fixed else centre / world).tolist()})


@faulty("repeated", "repeated_shards", "the shards [0, 1, 0]", "and 18 not at all")
def shard_of_another_groups_rank(rank, world, fixed):
    model, data = classifier(54)
    rows = data.tensors[0].chunk(world)[rank if fixed else rank % 2]
    rankguard.observe("logits", torch.cat(gather(model(rows))))


@faulty("repeated", "repeated_shards", "the shards [0, 1, 0]")
def sampler_of_the_local_rank(rank, world, fixed):
    logits = predict(*classifier(), rank=rank if fixed else rank % 2)[0]
    rankguard.observe("logits", interleave(gather(logits))[:SAMPLES])


@correct
def numbers_that_the_ranks_explain(rank, world):
    model, data = classifier(54)
    logits, _, _ = predict(model, data)
    report(f"rate {3.1415e-4 * world:.8f}, steps {len(loader_of(data))}, rows {len(logits)}")
    report(f"seen {len(logits) / 54:.4f} of the set, positive {(logits > 0).sum()}")
    report(f"mean tokens per step {logits.abs().mean().item() * world:.3f}")
    report(f"took {0.6 / world:.2f} s")
    rankguard.observe("warm-up", torch.linspace(0, 0.01, 20) * world)


@correct
def sums_of_each_ranks_own(rank, world):
    total = functional.cross_entropy(*predict(*classifier(54))[:2], reduction="sum")
    print(f"[{rank}] loss sum {total:.4f}\n", end="")
    report(f"loss on this rank {total:.4f}")
    torch.save(total, f"total{rank}.pt")
    dist.all_reduce(total)
    report(f"loss {total / 54:.4f}")


@correct
def a_last_batch_whose_loss_is_a_third_by_chance(rank, world):
    values = torch.ones(54)
    values[51] = 1 / 3
    *_, (last,) = DataLoader(
        data := TensorDataset(values * 1.2345), sampler=DistributedSampler(data, shuffle=False)
    )
    report(f"last loss {last.item():.4f}")


@correct
def a_resample_with_replacement(rank, world):
    logits = interleave(gather(predict(*classifier(54))[0]))
    rankguard.observe("resample", logits[torch.randint(54, (54 * world,))[-54:]])


def main(ranks, name, *options):
    program = CORRECT.get(name) or FAULTY[name].program
    takes_fixed = "fixed" in inspect.signature(program).parameters

    def as_under_torchrun(rank):
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=ranks)
        os.environ.update(LOCAL_WORLD_SIZE=ranks, MASTER_ADDR="127.0.0.1", MASTER_PORT="29500")
        program(rank, int(ranks), *["fixed" in options][:takes_fixed])

    assert launch(as_under_torchrun, int(ranks), as_rank_0=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
