"""Save GPT-2's weights to a local MinIO server, beside a bare obstore upload of the same bytes from memory."""

import io
import os

import common
from obstore.store import from_url

import statekeep as sk
from support.servers import BUCKET, Minio


def main():
    options = common.arguments(rounds=5)
    model = common.gpt2_with_adamw(steps=0)["model"]
    sk.save(model, file := io.BytesIO())
    data = file.getvalue()
    with Minio(options.folder) as server:
        os.environ.update(server.environment)
        store = from_url(BUCKET)
        cases = {
            "obstore": lambda: {
                "save": common.seconds(lambda: store.put("bare", data, chunk_size=8 << 20)),
                "restore": common.seconds(lambda: store.get("bare").bytes()),
            },
            "statekeep": lambda: {
                "save": common.seconds(lambda: sk.save(model, f"{BUCKET}/ours")),
                "restore": common.seconds(lambda: sk.restore(model, f"{BUCKET}/ours")),
            },
            "statekeep, in the background": lambda: {
                "save": common.seconds(lambda: sk.save(model, f"{BUCKET}/ours", background=True).result()),
            },
            "statekeep, compressed": lambda: {
                "save": common.seconds(lambda: sk.save(model, f"{BUCKET}/small", compression=True)),
                "restore": common.seconds(lambda: sk.restore(model, f"{BUCKET}/small")),
            },
        }
        extra = common.peak_memory(lambda: sk.save(model, f"{BUCKET}/ours"))[0]
        common.ratio_table(common.interleaved(cases, options.rounds), "obstore")
        print(f"The first save of {len(data) / 1e6:.0f} MB took {extra / 1e6:.0f} MB of memory.")
    common.remove(options.folder)


if __name__ == "__main__":
    main()
