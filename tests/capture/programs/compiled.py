import torch
from shared import llama, report, tokens

model = torch.compile(llama(), backend="aot_eager")
optimizer, losses = torch.optim.AdamW(model.parameters()), []
for _ in range(12):
    batch = tokens()
    loss = model(input_ids=batch, labels=batch).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    losses.append(loss.item())
report(losses)
