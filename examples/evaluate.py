"""A small, correct evaluation job with three gathers. Start it with torchrun."""

import torch
import torch.distributed as dist


def empty_slots(like):
    return [torch.empty_like(like) for _ in range(dist.get_world_size())]


dist.init_process_group("gloo")
torch.manual_seed(dist.get_rank())
losses, labels = torch.rand(100), torch.randint(10, (100,))
guesses = torch.where(losses < 0.8, labels, 0)

dist.all_gather(all_guesses := empty_slots(guesses), guesses)
dist.all_gather(all_labels := empty_slots(labels), labels)
dist.all_gather(all_losses := empty_slots(losses), losses)

if dist.get_rank() == 0:
    accuracy = (torch.cat(all_guesses) == torch.cat(all_labels)).float().mean()
    print(f"accuracy {accuracy:.1%}, hardest example {torch.cat(all_losses).argmax()}")
dist.destroy_process_group()
