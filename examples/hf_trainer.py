"""An ordinary script with `datasets` and `Trainer`, and one added line. See docs/guides/hugging-face.md."""

import datasets
import sample_data
import transformers
from torchvision import transforms

import gpufeed

gpufeed.patch()  # the added line

steps = transforms.Compose([transforms.RandomResizedCrop(32, (0.5, 1)), transforms.ToTensor()])


def prepare(rows):
    return {"pixel_values": [steps(image.convert("RGB")) for image in rows["image"]], "labels": rows["label"]}


photos = datasets.Dataset.from_parquet(f"{sample_data.hub()}/train-*.parquet", cache_dir="data/hf_cache")

transformers.set_seed(0)
tiny = transformers.ResNetConfig(embedding_size=16, hidden_sizes=[32], depths=[1], num_labels=3)
arguments = transformers.TrainingArguments(
    "data/trainer", learning_rate=0.02, num_train_epochs=4, remove_unused_columns=False, save_strategy="no"
)
trainer = transformers.Trainer(
    transformers.ResNetForImageClassification(tiny), arguments, train_dataset=photos.with_transform(prepare)
)
trainer.train()
print(f"loss {trainer.evaluate(trainer.train_dataset)['eval_loss']:.2f}")
