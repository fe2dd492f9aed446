"""A background save's stall and a restore, for GPT-2 with AdamW on a GPU, beside one pinned copy and DCP."""

import common
import peers
import torch
import torch.distributed.checkpoint as dcp

import statekeep as sk

FLOOR = "one pinned copy"


def main():
    options = common.arguments(rounds=9, device="cuda")
    has_gpu = options.device == "cuda"
    if has_gpu and not torch.cuda.is_available():
        print("Skipped: there is no GPU.")
        return
    tensors = common.flat_tensors(gpt2_shaped(options.device))
    size = sum(tensor.nbytes for tensor in tensors.values())
    on_device = torch.zeros(size, dtype=torch.uint8, device=options.device)
    on_host = torch.zeros(size, dtype=torch.uint8, pin_memory=has_gpu)
    path, stager = options.folder / "checkpoint", peers.reused_stager(has_gpu=has_gpu)

    def seconds(work):
        wait = torch.cuda.synchronize if has_gpu else lambda: None
        wait()
        return common.seconds(lambda: (work(), wait()))

    def case(start, finish, restore):
        def run():
            pending = []
            stall = seconds(lambda: pending.append(start()))
            finish(pending[0])
            common.warm(path)
            restored = seconds(lambda: restore(tensors, path))
            common.remove(path)
            return {"stall": stall, "restore, in page cache": restored}

        return run

    cases = {
        FLOOR: lambda: {
            "stall": seconds(lambda: on_host.copy_(on_device)),
            "restore, in page cache": seconds(lambda: on_device.copy_(on_host)),
        },
        "statekeep": case(lambda: sk.save(tensors, path, background=True), lambda write: write.result(), sk.restore),
        "DCP, reused DefaultStager": case(
            lambda: dcp.async_save(tensors, checkpoint_id=path, async_stager=stager),
            peers.finish_dcp,
            peers.dcp_restore,
        ),
    }
    print(f"{size / 1e9:.2f} GB on {torch.cuda.get_device_name() if has_gpu else options.device}\n")
    common.ratio_table(common.interleaved(cases, options.rounds), FLOOR)


def gpt2_shaped(device):
    """Its weights are random, so that nothing is downloaded."""
    layers = [torch.nn.TransformerEncoderLayer(768, 12, 3072) for _ in range(12)]
    model = torch.nn.ModuleList([torch.nn.Embedding(50257, 768), torch.nn.Embedding(1024, 768), *layers]).to(device)
    for parameter in model.parameters():
        parameter.grad = torch.randn_like(parameter)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    optimizer.step()
    optimizer.zero_grad()
    return {"model": model, "optimizer": optimizer}


if __name__ == "__main__":
    main()
