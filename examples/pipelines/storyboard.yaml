# yaml-language-server: $schema=../../docs/pipeline.schema.json
#
# A frame and a narration for each scene, joined in one shot.
#   evolink-flows run storyboard.csv --pipeline storyboard.yaml --to film
id: "scene-{scene}"
steps:
  frame:
    model: z-image-turbo
    input:
      prompt: "Storyboard frame, ink and wash: {description}"
      size: "16:9"
    max_attempts: 2
    fallback_models: [nano-banana-2-lite-beta]
  narration:
    model: sandbox-speech  # Only the sandbox has it. `evolink-flows models` lists the service's speech models.
    input:
      prompt: "{narration}"
  shot:
    model: wan3.0-reference-video
    input:
      prompt: "{camera}. {description}"
      image_urls: "{steps.frame.file}"
      audio_urls: "{steps.narration.file}"
      duration: "{seconds}"
