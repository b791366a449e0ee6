"""A service that keeps batches of parsed orders, and goes on using one batch in ten.

It grows to the number of MiB in the file argv[1], and says when it has.
"""

import gc
import json
import pathlib
import random
import sys
import time

ORDERS_IN_A_BATCH = 4000
BATCHES_FOR_EACH_IN_USE = 10
SECONDS_BETWEEN_USES = 5


def order(number: int) -> dict[str, object]:
    name = random.choice(["ada", "bruno", "chen", "dara", "emil", "farah", "goran", "hana"])
    return {
        "id": 10_000_000 + number,
        "token": f"{random.getrandbits(96):024x}",
        "receipt": random.randbytes(128).hex(),
        "email": f"{name}{random.randrange(9999)}@example.com",
        "created": 1_700_000_000 + random.randrange(30_000_000),
        "state": random.choice(["paid", "shipped", "delivered", "returned"]),
        "items": [
            {"product": f"/products/{random.randrange(50_000)}", "price": random.random() * 100}
            for _ in range(random.randint(1, 3))
        ],
    }


def heap_mib() -> int:
    lines = pathlib.Path("/proc/self/status").read_text().splitlines()
    return sum(int(it.split()[1]) for it in lines if it.startswith(("RssAnon", "VmSwap"))) >> 10


def main() -> None:
    # A full collection would touch every object. Large services turn it off, or freeze their heap.
    gc.disable()
    random.seed(1)
    text = json.dumps([order(number) for number in range(ORDERS_IN_A_BATCH)])
    batches: list[list[dict[str, object]]] = []
    reached, next_use = 0, 0.0
    while True:
        goal = int(pathlib.Path(sys.argv[1]).read_text() or reached)
        if goal == reached:
            time.sleep(0.5)
        elif heap_mib() < goal:
            batches.append(json.loads(text))
            print("growing", flush=True)
        else:
            reached = goal
            print(f"has {goal} MiB", flush=True)
        if time.monotonic() >= next_use:
            for batch in batches[::BATCHES_FOR_EACH_IN_USE]:
                assert all(it["state"] and it["items"] for it in batch)
            next_use = time.monotonic() + SECONDS_BETWEEN_USES


main()
