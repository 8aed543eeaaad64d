"""Where people train: transformers' Trainer, and DDP and FSDP2 on two local ranks."""

import os

import deepnorm
import deepnorm.torch as dn
import pytest
import torch
import transformers
from families import tiny
from ranks import on_two_ranks
from safetensors.torch import load_file, save_file
from torch import distributed

pytestmark = pytest.mark.cpu

SETTINGS = {"scheme": "completep", "base_layers": 1}


def llama():
    return tiny("llama", 4, transformers.AutoModelForCausalLM, tie_word_embeddings=True)


def test_trainer_saves_resumes_and_publishes(tmp_path):
    def trainer():
        model, example = llama()
        plan = dn.apply(model, example, **SETTINGS)
        optimizer = dn.optimizer(torch.optim.AdamW, model, plan, lr=1e-2)
        arguments = transformers.TrainingArguments(
            tmp_path, max_steps=8, save_steps=4, use_cpu=True, report_to=[], disable_tqdm=True
        )
        data = [{"input_ids": ids, "labels": ids} for ids in example["input_ids"]]
        own = transformers.Trainer(
            model, arguments, train_dataset=data, optimizers=(optimizer, None)
        )
        return own, example, plan

    (first, example, plan), (second, _, _) = trainer(), trainer()
    fresh = first.model.eval()(**example).logits
    first.train()
    wanted = first.model.eval()(**example).logits
    assert not torch.allclose(wanted, fresh, atol=0.05)
    first.save_model(tmp_path / "final")
    published = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "final")
    torch.testing.assert_close(published(**example).logits, wanted)
    second.train(str(tmp_path / "checkpoint-4"))
    torch.testing.assert_close(second.model.eval()(**example).logits, wanted)
    settings = {"plan": plan, "optimizer": second.optimizer, "weights": False, "rehearse": False}
    assert dn.audit(second.model, example, **settings)["verdict"] == "pass"

    file = tmp_path / "checkpoint-4/model.safetensors"
    old = {"model.layers.0.mlp.down_proj.deepnorm_multiplier": torch.tensor(0.25)}
    save_file(load_file(file) | old, file)
    with pytest.raises(deepnorm.InputError, match="fold"):
        trainer()[0].train(str(file.parent))


def losses(model, example, optimizer):
    found = []
    for _ in range(3):
        optimizer.zero_grad()
        found.append(model(**example, labels=example["input_ids"]).loss)
        found[-1].backward()
        optimizer.step()
    return torch.stack(found).detach()


def with_fsdp1(example):
    from torch.distributed.fsdp import FullyShardedDataParallel

    def start():
        torch.manual_seed(0)
        model = llama()[0]
        plan = dn.apply(model, example, scheme="own", base_layers=1)
        return model, plan, dn.optimizer(torch.optim.AdamW, model, plan, lr=1e-2)

    def wrapped(model, **options):
        return FullyShardedDataParallel(model, device_id=torch.device("cpu"), **options)

    model, plan, optimizer = start()
    wanted = losses(model, example, optimizer)
    for is_built_first in True, False:
        model, plan, optimizer = start()
        model = wrapped(model, use_orig_params=True)
        late = None if is_built_first else dn.optimizer(torch.optim.AdamW, model, plan, lr=1e-2)
        torch.testing.assert_close(losses(model, example, late or optimizer), wanted)
        model, plan, optimizer = start()
        model = wrapped(model)
        with pytest.raises(deepnorm.InputError, match="use_orig_params=True"):
            losses(
                model,
                example,
                optimizer if is_built_first else torch.optim.AdamW(model.parameters()),
            )


def on_each_rank(rank, folder):
    from torch.distributed.fsdp import fully_shard

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    torch.manual_seed(rank)
    model, example = llama()
    replica = torch.nn.parallel.DistributedDataParallel(model)
    plan = dn.apply(replica, example, **SETTINGS)
    optimizer = dn.optimizer(torch.optim.AdamW, replica, plan, lr=1e-2)
    if rank == 0:
        assert dn.audit(replica, example, plan=plan, optimizer=optimizer)["verdict"] == "pass"
    losses(replica, example, optimizer)
    own = torch.cat([p.detach().flatten() for p in model.parameters()])
    both = [torch.empty_like(own), torch.empty_like(own)]
    distributed.all_gather(both, own)
    assert torch.equal(*both)

    model = llama()[0]
    early = torch.optim.AdamW(dn.param_groups(model, plan, lr=1e-2))
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=distributed.init_device_mesh("cpu", (2,)))
    with pytest.raises(deepnorm.InputError, match="fully_shard"):
        losses(model, example, early)
    model.zero_grad()
    dn.apply(model, plan)
    optimizer = dn.optimizer(torch.optim.AdamW, model, plan, lr=1e-2)
    if rank == 0:
        assert dn.audit(model, example, plan=plan, optimizer=optimizer)["verdict"] == "inconclusive"
        assert dn.audit(model, example, plan=plan, optimizer=early)["verdict"] == "fail"
    whole = llama()[0]
    whole.load_state_dict({name: t.full_tensor() for name, t in model.state_dict().items()})
    assert not torch.equal(*whole.model.layers[0].mlp.up_proj.weight.chunk(2))
    assert dn.audit(whole, example, plan=plan)["verdict"] == "pass"
    wanted = losses(whole, example, dn.optimizer(torch.optim.AdamW, whole, plan, lr=1e-2))
    torch.testing.assert_close(losses(model, example, optimizer), wanted)
    with_fsdp1(example)
    distributed.destroy_process_group()


@pytest.mark.skipif(not hasattr(torch.cpu.Stream, "record_event"), reason="FSDP2 needs a GPU here")
def test_two_ranks(tmp_path):
    on_two_ranks(on_each_rank, tmp_path)


def test_attach_saves_the_plan_and_finds_it_again(tmp_path):
    def trainer(with_plan):
        model, example = llama()
        arguments = transformers.TrainingArguments(
            tmp_path, max_steps=4, save_steps=2, use_cpu=True, report_to=[], disable_tqdm=True
        )
        data = [{"input_ids": ids, "labels": ids} for ids in example["input_ids"]]
        own = transformers.Trainer(model, arguments, train_dataset=data)
        dn.attach(own, dn.plan(model, example, scheme="own", base_layers=1) if with_plan else None)
        return own

    first, second = trainer(with_plan=True), trainer(with_plan=False)
    first.train()
    with pytest.raises(deepnorm.InputError, match="no plan"):
        second.train()
    second.train(str(tmp_path / "checkpoint-2"))
    torch.testing.assert_close(second.model.state_dict(), first.model.state_dict())
    assert {g["step_multipliers"]["lr"] for g in second.optimizer.param_groups} == {1, 1 / 4}
