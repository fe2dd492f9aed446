"""Ten steps of a frozen GPT-2 with a small head, with and without `link_unchanged`."""

import statistics

import common
import torch

import statekeep as sk


def main():
    options = common.arguments(rounds=5)
    model = common.gpt2_with_adamw(steps=0)["model"].transformer.requires_grad_(False)
    model.head = torch.nn.Linear(768, 10)
    state = {"model": model, "optimizer": torch.optim.AdamW(model.head.parameters())}
    backbone = sum(parameter.nbytes for parameter in model.parameters())
    batch = common.tokens()[None, :16]

    def case(link):
        times = []
        with sk.Run(options.folder / "run", state, link_unchanged=link, background=False) as run:
            for step in range(1, 11):
                model.head(model(batch).last_hidden_state).square().mean().backward()
                state["optimizer"].step()
                state["optimizer"].zero_grad()
                times.append(common.seconds(lambda step=step: run.save(step)))
        sizes = {path.stat().st_ino: path.stat().st_size for path in common.files(options.folder / "run")}
        common.remove(options.folder / "run")
        return {"later save": statistics.median(times[2:]), "backbones": sum(sizes.values()) / backbone}

    results = common.interleaved({"full": lambda: case(False), "linked": lambda: case(True)}, options.rounds)
    rows = [[name, f"{row['later save']:.3f} s", f"{row['backbones']:.2f}"] for name, row in results.items()]
    common.table(["", "a later save", "backbones on disk"], rows)
    print(f"A linked save is {results['full']['later save'] / results['linked']['later save']:.1f}x as fast.")


if __name__ == "__main__":
    main()
