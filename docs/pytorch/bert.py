"""DeepNorm on transformers' BERT, whose code stays as it is."""

import deepnorm.torch as dn
import torch
import transformers

config = transformers.BertConfig(
    num_hidden_layers=24, hidden_size=64, num_attention_heads=2, intermediate_size=256
)
model = transformers.BertForSequenceClassification(config)
example = {"input_ids": torch.randint(config.vocab_size, (2, 16))}

plan = dn.plan(model, example, base_layers=6)
dn.apply(model, plan)
optimizer = dn.optimizer(torch.optim.AdamW, model, plan, lr=1e-3)
audit = dn.audit(model, example, plan=plan, optimizer=optimizer)
assert audit["verdict"] == "pass", audit

model(**example, labels=torch.tensor([0, 1])).loss.backward()
optimizer.step()

stock = transformers.BertForSequenceClassification(config)
stock.load_state_dict(model.state_dict())
torch.testing.assert_close(stock.eval()(**example).logits, model.eval()(**example).logits)
