"""Fine-tune on conversations: tokenize them once, then train on packed rows, with loss on the answers alone.

Run it again after an interruption, and it goes on from its last checkpoint.
"""

import argparse

import torch
import transformers
from transformers.trainer_utils import get_last_checkpoint

import plast_uring as pu
from plast_uring.adapters.transformers import Trainer


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("chats", help='a file or folder of rows such as {"messages": [...]}')
    add("--out", default="sft", help="the folder for the tokens")
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a Hub name or a folder")
    add("--save", default="tuned", help="the folder for the checkpoints and the trained model")
    add("--seq-len", type=int, default=2048, help="at least the longest conversation")
    add("--batch-size", type=int, default=4, help="rows on each rank")
    add("--packing", choices=("best_fit", "pad"), default="best_fit", help="pad gives each conversation its own row")
    add("--epochs", type=int, default=1)
    add("--learning-rate", type=float, default=2e-5)
    add("--device", choices=("cpu", "cuda"), default="cpu")
    return parser.parse_args()


def main() -> None:
    args = parse()
    settings = transformers.TrainingArguments(  # first, because it starts the process group
        args.save,
        num_train_epochs=args.epochs,
        per_device_train_batch_size=args.batch_size,
        learning_rate=args.learning_rate,
        logging_steps=1,
        use_cpu=args.device == "cpu",
        report_to="none",
    )
    with settings.main_process_first(local=False):  # the other ranks then find the work done
        data = pu.pretokenize(args.chats, args.out, tokenizer=args.model, chat=True)
    loader = pu.Loader(
        data,
        seq_len=args.seq_len,
        batch_size=args.batch_size,
        packing=args.packing,
        drop_last=False,
        output="transformers",
        framework="torch",
        device=settings.device,
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)  # only so that it is saved with the model
    trainer = Trainer(model, settings, train_dataset=loader, processing_class=tokenizer)
    trainer.accelerator.wait_for_everyone()  # the first rank has made the folder
    trainer.train(resume_from_checkpoint=get_last_checkpoint(args.save))
    trainer.save_model()


if __name__ == "__main__":
    main()
