"""Kill the service at random moments of intake and analysis of plans and fractions, on simulated images.

python benchmarks/clinic_kills.py [KILLS] [SEED]
"""

import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from service.kills import survive_kills

if __name__ == "__main__":
    kills = int(sys.argv[1]) if len(sys.argv) > 1 else 50
    with tempfile.TemporaryDirectory() as folder:
        counts = survive_kills(
            Path(folder), kills, seed=int(sys.argv[2]) if len(sys.argv) > 2 else 0, with_course=True
        )
    print(f"{kills} kills")
    for name, count in counts.items():
        print(f"{name}: {count}")
    faults = counts["lost"] + counts["doubled"] + counts["results without maps"]
    faults += abs(counts["fractions doubled"]) + kills - counts["fractions judged"]
    sys.exit(bool(faults) or counts["plans that passed"] != kills or counts["trend points"] != 2 * kills)
