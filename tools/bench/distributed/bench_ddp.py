"""DDP's time to the same loss over 1 Gbit/s, and its bytes on 2, 4 and 8 machines.

By default it trains the transformer with one seed. These print the tables of docs/compression.md:

    bench_ddp.py --full      both models with three seeds each
    bench_ddp.py --codecs    each codec's loss under AdamW and SGD
"""

import gc
import statistics
import sys

import harness

CODEC = "int4"
CODECS = ["fp16", "bf16", "fp8e4m3", "int8", "int4", "adaptive:0.1", "adaptive"]
SEEDS = 0, 1, 2
# A run has reached plain DDP's final loss when it is within this factor of it.
TOLERANCE = 1.01
TIME_CASE, BYTES_CASE = f"ddp/time-to-loss/{CODEC}", f"ddp/bytes/{CODEC}"


def race(kind, seed):
    """For each method: its final loss, bytes a step, and seconds to plain DDP's final loss."""
    training.train(kind, CODEC, seed, steps=1)  # PyTorch's first steps are slow
    runs = {training.PLAIN: training.train(kind, training.PLAIN, seed)}
    goal = runs[training.PLAIN].losses[-1] * TOLERANCE
    for method in training.FP16, *training.POWER_SGD, CODEC:
        runs[method] = training.train(kind, method, seed, until=goal)
    final = training.STEPS // training.EVALUATE_EVERY
    return {
        method: (run.losses[final], run.bytes_a_step, run.seconds_to(goal))
        for method, run in runs.items()
    }


def report_time():
    results = network.on_machines(2, lambda: race(training.Transformer, 0))[0]
    loss, _, seconds = results.pop(CODEC)
    for method, (_, _, their_seconds) in results.items():
        harness.report(TIME_CASE, seconds, method, their_seconds)
    plain_loss = results[training.PLAIN][0]
    harness.report_amount(TIME_CASE, "final loss", loss, training.PLAIN, plain_loss)


def report_bytes():
    def both():
        return [training.bytes_a_step(method) / 1e6 for method in (CODEC, training.PLAIN)]

    for count in 2, 4, 8:
        ours, plain = map(max, zip(*network.on_machines(count, both, limited=False), strict=True))
        case = f"{BYTES_CASE}/{count}-machines"
        harness.report_amount(case, "MB a step", ours, training.PLAIN, plain)


def print_full():
    def means(kind):
        races = network.on_machines(2, lambda: [race(kind, seed) for seed in SEEDS])[0]
        by_seed = {method: [each[method] for each in races] for method in races[0]}
        return {m: [*map(statistics.mean, zip(*its, strict=True))] for m, its in by_seed.items()}

    models = {name: means(kind) for name, kind in training.MODELS.items()}
    print("| method |", *(f"{name}: final loss | MB a step | seconds |" for name in models))
    print("|---" * (1 + 3 * len(models)) + "|")
    for method in models["transformer"]:
        cells = [method]
        for rows in models.values():
            (loss, sent, seconds), plain = rows[method], rows[training.PLAIN][0]
            cells.append(f"{loss:.3f}" if method == training.PLAIN else f"{loss / plain - 1:+z.1%}")
            cells += f"{sent / 1e6:.2f}", f"{seconds:.1f}"
        print(f"| {' | '.join(cells)} |")


def print_codecs():
    columns = [(name, optimizer) for optimizer in ("AdamW", "SGD") for name in training.MODELS]

    def work():
        plain = []
        for method in training.PLAIN, *CODECS:
            runs = [training.train(training.MODELS[name], method, 0, its) for name, its in columns]
            plain = plain or runs
            cells = [
                f"{run.losses[-1]:.3f} ({run.losses[-1] / other.losses[-1] - 1:+z.1%})"
                for run, other in zip(runs, plain, strict=True)
            ]
            if training.dist.get_rank() == 0:
                fewer = plain[0].bytes_a_step / runs[0].bytes_a_step
                print(f"| {method} | {fewer:.1f} | {' | '.join(cells)} |", flush=True)

    print(f"| codec | times fewer bytes | {' | '.join(map(', '.join, columns))} |")
    print("|---" * (2 + len(columns)) + "|")
    network.on_machines(2, work, limited=False)


def main():
    if not network.is_possible():
        harness.skip("ddp", "this user cannot make network namespaces with a limited link")
        return
    training.prepare()
    gc.freeze()  # a forked rank would copy every page that its collector visits
    if "--full" in sys.argv:
        print_full()
    elif "--codecs" in sys.argv:
        print_codecs()
    else:
        for case, report in (TIME_CASE, report_time), (BYTES_CASE, report_bytes):
            if harness.wanted(case):
                report()
    gc.unfreeze()


# Importing PyTorch takes seconds, which a run of other cases is spared.
if __name__ == "__main__" and (harness.wanted(TIME_CASE) or harness.wanted(BYTES_CASE)):
    import network
    import training

    main()
