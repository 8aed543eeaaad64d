"""DeepNorm on transformers' BERT, whose code stays as it is."""

import deepnorm.torch as dn
import torch
import transformers

config = transformers.BertConfig(
    num_hidden_layers=24, hidden_size=64, num_attention_heads=2, intermediate_size=256
)
model = transformers.BertForSequenceClassification(config)
example = {"input_ids": torch.randint(config.vocab_size, (2, 16))}

dn.apply(model, example)
optimizer = torch.optim.AdamW(dn.param_groups(model, example, lr=1e-3, base_layers=6))
audit = dn.audit(model, example, optimizer=optimizer, base_layers=6)
assert audit["verdict"] == "pass", audit

model(**example, labels=torch.tensor([0, 1])).loss.backward()
optimizer.step()

stock = transformers.BertForSequenceClassification(config)
stock.load_state_dict(dn.fold(model).state_dict())
torch.testing.assert_close(stock.eval()(**example).logits, model.eval()(**example).logits)
