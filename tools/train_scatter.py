"""Train the network that corrects the scatter from a patient, and write it into the package.

python tools/train_scatter.py [--seed 0] [--examples FILE.npz]

It needs the `train` extra, and takes about 15 minutes on one core. A new network changes the hash that slab
fits record, so each machine falls back to the physical model until its slabs are commissioned again.
"""

import argparse
import time
from pathlib import Path

from epidverify.learn.scatter.examples import load_examples, save_examples
from epidverify.patient import scatter_network
from epidverify.studies.scatter_examples import examples_of_body

BODIES, STEPS = 720, 10_000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--bodies", type=int, default=BODIES)
    parser.add_argument("--steps", type=int, default=STEPS)
    parser.add_argument("--examples", type=Path, help="read the examples from here, or keep them here")
    shipped = Path(scatter_network.__file__).with_name(scatter_network.NETWORK_FILE)
    parser.add_argument("--out", type=Path, default=shipped)
    options = parser.parse_args()

    if options.examples and options.examples.exists():
        examples = load_examples(options.examples)
    else:
        examples = [each for body in range(options.bodies) for each in examples_of_body(body, options.seed)]
        if options.examples:
            save_examples(examples, options.examples)
    print(f"{len(examples)} examples after {time.process_time():.0f} s", flush=True)

    from epidverify.learn.scatter.training import train_scatter_network

    trained = train_scatter_network(
        examples, options.steps, options.seed, lambda line: print(line, flush=True)
    )
    options.out.write_bytes(trained)
    print(f"wrote {options.out}, {len(trained) / 1000:.0f} kB, after {time.process_time():.0f} s")


if __name__ == "__main__":
    main()
