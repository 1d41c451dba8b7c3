# Two photos of each product, then a clip from the first that passes its checks.
id: "{sku}"
steps:
  photo:
    model: image
    input: {prompt: "A {name} {setting}", size: "16:9"}
    candidates: 2
    select: first
  clip:
    model: video
    input: {prompt: "Slowly orbit the {name}", image_urls: "{steps.photo.file}", duration: 4}
