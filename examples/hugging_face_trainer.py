"""Fine-tunes a language model with the Transformers trainer, on text streamed from parquet files.

    pip install '.[transformers]' datasets
    ftd run --nproc-per-node 2 examples/hugging_face_trainer.py 'shards/*.parquet' --output tuned

Only the import of the trainer is particular to ftd. Each file needs a column named "text".
"""

import argparse

import torch
from datasets import load_dataset
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForLanguageModeling,
    TrainingArguments,
)

from trainer_hooks.transformers import ElasticTrainer as Trainer


def parse_arguments():
    parser = argparse.ArgumentParser()
    parser.add_argument("files", help="a pattern of parquet files")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a hub name or a folder")
    parser.add_argument("--output", default="tuned", help="a folder that all hosts share")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--length", type=int, default=64, help="most tokens in a text")
    return parser.parse_args()


def main():
    args = parse_arguments()
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    texts = load_dataset("parquet", data_files=args.files, split="train", streaming=True)
    samples = texts.map(
        lambda row: tokenizer(row["text"], truncation=True, max_length=args.length),
        remove_columns=["text"],
    )
    trainer = Trainer(
        model=AutoModelForCausalLM.from_pretrained(args.model),
        args=TrainingArguments(
            args.output,
            max_steps=args.steps,
            per_device_train_batch_size=4,
            logging_steps=10,
            save_strategy="no",  # ftd keeps the checkpoints
            use_cpu=not torch.cuda.is_available(),
        ),
        train_dataset=samples,
        data_collator=DataCollatorForLanguageModeling(tokenizer, mlm=False),
        processing_class=tokenizer,
    )
    trainer.train()
    trainer.save_model()


if __name__ == "__main__":
    main()
