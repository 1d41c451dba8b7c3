# Two photos of each product, then a clip from the first that passes its checks. The jingle has no parent.
id: "{sku}"
steps:
  photo:
    model: z-image-turbo
    input: {prompt: "A {name} {setting}", size: "16:9"}
    candidates: 2
    select: first
  clip:
    model: wan3.0-reference-video
    input: {prompt: "Slowly orbit the {name}", image_urls: "{steps.photo.file}", duration: 4, quality: 480p}
  jingle:
    model: suno-v6
    input: {prompt: "A short folk tune about a {name}"}
