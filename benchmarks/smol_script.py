"""Ten steps of SmolLM2-135M, in a script that knows nothing of the kit. For `make bench`."""

import torch
from transformers import AutoModelForCausalLM

torch.manual_seed(0)
model = AutoModelForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M", dtype=torch.float32)
optimizer = torch.optim.AdamW(model.train().parameters(), lr=5e-5)
for tokens in torch.randint(model.config.vocab_size, (10, 2, 128)):
    model(input_ids=tokens, labels=tokens).loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
