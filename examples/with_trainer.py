"""The transformers Trainer, with a loader for its dataset. Each checkpoint holds the loader's state."""

import os

import common
import transformers
from transformers.trainer_utils import get_last_checkpoint

import plast_uring as pu
from plast_uring.adapters.transformers import Trainer


def main() -> None:
    args = common.parse(__doc__)
    batch_size = args.global_batch // int(os.environ.get("WORLD_SIZE", 1))
    settings = transformers.TrainingArguments(  # first, because it starts the process group
        args.checkpoints,
        max_steps=args.steps,
        per_device_train_batch_size=batch_size,
        learning_rate=3e-3,
        save_strategy="steps" if args.checkpoints else "no",
        save_steps=args.save_every,
        use_cpu=args.device == "cpu",
        report_to="none",
    )
    loader = pu.Loader(
        args.data,
        seq_len=args.seq_len,
        batch_size=batch_size,
        output="transformers",
        framework="torch",
        device=settings.device,
    )
    sizes = {"hidden_size": 64, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 4}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=args.vocabulary, **sizes))
    trainer = Trainer(model, settings, train_dataset=loader)
    has_folder = args.checkpoints and os.path.isdir(args.checkpoints)
    trainer.train(resume_from_checkpoint=get_last_checkpoint(args.checkpoints) if has_folder else None)


if __name__ == "__main__":
    main()
