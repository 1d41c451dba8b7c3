# yaml-language-server: $schema=../../docs/pipeline.schema.json
#
# Two photos of each product, and a clip from the first one that passes its checks.
#   evolink-flows run product_clip.csv --pipeline product_clip.yaml --to campaign
id: "{sku}"
steps:
  photo:
    model: nano-banana-2-lite-beta
    input:
      prompt: "A studio photo of a {colour} {name} on a kitchen table"
      size: "16:9"
    candidates: 2
    select: first
  clip:
    model: wan3.0-reference-video
    input:
      prompt: "Slowly orbit the {name}"
      image_urls: "{steps.photo.file}"
      duration: 5
