"""transformers' LLaMA as DeepNorm. Its norms move to the sums, so it needs a forward of its own."""

import deepnorm.torch as dn
import torch
import transformers
from transformers.models.llama.modeling_llama import LlamaDecoderLayer


class PostNormLayer(LlamaDecoderLayer):
    def forward(self, x, **attention):
        x = self.input_layernorm(x + self.self_attn(x, **attention)[0])
        return self.post_attention_layernorm(x + self.mlp(x))


def post_norm_llama(config):
    model = transformers.LlamaForCausalLM(config)
    layers = (PostNormLayer(config, index) for index in range(config.num_hidden_layers))
    model.model.layers = torch.nn.ModuleList(layers)
    model.model.norm = torch.nn.Identity()  # The last sublayer ends in a norm already.
    return model


if __name__ == "__main__":
    sizes = {"hidden_size": 64, "num_attention_heads": 4, "intermediate_size": 172}
    model = post_norm_llama(transformers.LlamaConfig(num_hidden_layers=24, **sizes))
    example = {"input_ids": torch.randint(model.config.vocab_size, (2, 16))}

    plan = dn.plan(model, example, base_layers=6)
    dn.apply(model, plan)
    optimizer = dn.optimizer(torch.optim.AdamW, model, plan, lr=1e-3)
    audit = dn.audit(model, example, plan=plan, optimizer=optimizer)
    assert audit["verdict"] == "pass", audit
