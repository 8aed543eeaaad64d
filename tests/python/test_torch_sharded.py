"""audit(collective=True) on a model that FSDP2 has sharded over two local ranks."""

import copy
import os
from datetime import timedelta

import deepnorm
import deepnorm.torch as dn
import pytest
import torch
import transformers
from families import tiny
from ranks import on_two_ranks
from stacks import causes
from torch import distributed

pytestmark = pytest.mark.cpu


def llama():
    return tiny("llama", 2, transformers.AutoModelForCausalLM, tie_word_embeddings=True)[0]


def batch(seed, length=8):
    ids = torch.randint(3, 128, (2, length), generator=torch.Generator().manual_seed(seed))
    return {"input_ids": ids, "labels": ids}


def sharded(plan, **options):
    from torch.distributed.fsdp import fully_shard

    torch.manual_seed(0)
    model = llama()
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=distributed.init_device_mesh("cpu", (2,)), **options)
    dn.apply(model, plan)
    return model, dn.optimizer(torch.optim.AdamW, model, plan, lr=3e-3)


def trained(model, optimizer, example):
    for _ in range(2):
        model(**example).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return [p.to_local().clone() for p in model.parameters()]


def on_each_rank(rank, folder):
    from torch.distributed.fsdp import MixedPrecisionPolicy

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    torch.manual_seed(0)
    store, limit = f"file://{folder}/store", timedelta(seconds=120)
    distributed.init_process_group("gloo", store, limit, rank=rank, world_size=2)
    plan, example = dn.plan(llama(), batch(0), scheme="completep", base_layers=1), batch(rank)
    model, optimizer = sharded(plan)

    def audit(own=example, **options):
        options = {"optimizer": optimizer} | options
        result, both = dn.audit(model, own, plan=plan, collective=True, **options), [None, None]
        distributed.all_gather_object(both, (dict(result), str(result)))
        assert both[0] == both[1]
        return result

    # The ranks' batches make up that of a model in one piece, so the losses must be its losses.
    right, whole = audit(), llama()
    assert (right["verdict"], right["not_checked"]) == ("pass", []), right
    whole.load_state_dict({name: t.full_tensor() for name, t in model.state_dict().items()})
    both = {key: torch.cat([batch(0)[key], batch(1)[key]]) for key in example}
    alone = dn.diagnose(whole, both, dn.optimizer(torch.optim.AdamW, whole, plan, lr=3e-3))
    assert right["losses"] == pytest.approx(alone["losses"], rel=1e-3)

    name = "model.layers.1.mlp.up_proj.weight"
    shard = model.get_parameter(name).detach().to_local()
    values = shard.clone()
    for factor, cause in (torch.nan, "not_finite"), (3, "wrong_gain"):
        shard *= factor if rank else 1
        found = audit(rehearse=factor != 3)["findings"]
        assert any(each["cause"] == cause and name in each["tensors"] for each in found), found
        shard.copy_(values)

    # Only one rank's example is at fault, and it needs more passes than the other's.
    packed = batch(1, 12) | {"position_ids": torch.arange(12).expand(2, -1) % 6}
    packed["attention_mask"] = torch.ones(2, 12)
    assert causes(audit(packed if rank else example, optimizer=None)) == ["mixed_documents"]

    def fail_in_backward(_module, _args, output):
        if rank and output.requires_grad:
            output.register_hook(lambda _: 1 / 0)

    with model.model.layers[1].mlp.register_forward_hook(fail_in_backward):
        assert "Rank 1 raised ZeroDivisionError" in audit()["doubts"][0]
    stopped = audit(example if rank else {"input_ids": example["input_ids"] + 999})
    assert stopped["verdict"] == "inconclusive" and "Rank 0 raised IndexError" in str(stopped)
    with pytest.raises(deepnorm.InputError, match="causal is"):
        audit(causal="yes")

    assert not optimizer.state and all(p.grad is None for p in model.parameters())
    wanted = trained(*sharded(plan), example)
    torch.testing.assert_close(trained(model, optimizer, example), wanted, atol=0, rtol=0)

    model, optimizer = sharded(plan, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    weights = trained(model, optimizer, example)
    state = copy.deepcopy([each["exp_avg"].to_local() for each in optimizer.state.values()])
    assert audit(batch(2 + rank), weights=False)["verdict"] == "pass"
    now = [each["exp_avg"].to_local() for each in optimizer.state.values()]
    now += [p.to_local() for p in model.parameters()]
    torch.testing.assert_close(now, state + weights, atol=0, rtol=0)
    distributed.destroy_process_group()


@pytest.mark.skipif(not hasattr(torch.cpu.Stream, "record_event"), reason="FSDP2 needs a GPU here")
def test_two_ranks_get_one_verdict_and_their_model_back(tmp_path):
    on_two_ranks(on_each_rank, tmp_path)
