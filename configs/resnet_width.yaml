# A small ResNet on generated images of stripes, each image split on its width over 4 devices.
# For your own images, name a function that returns a sequence of {"images": ..., "labels": ...}.

model:
  name: resnet
  num_classes: 8
  features: 16
  depths: [1, 1]

data:
  function: autopar.models.resnet.stripes:Stripes
  options: {height: 32, width: 128, directions: 8}
  batch_size: 16

optimizer:
  name: adamw
  learning_rate: 5e-3
  warmup_steps: 10
  schedule: cosine

# dp takes the devices that mp leaves. On a single accelerator, pass mesh.mp=1.
mesh: {dp: -1, mp: 4}

parallel:
  mp_config: {parallelize_plan: expert}

steps: 100
eval_every: 50
eval_batches: 4
