# yaml-language-server: $schema=../../docs/pipeline.schema.json
#
# Each prompt on three models, in two sizes.
#   evolink-flows run compare_models.csv --pipeline compare_models.yaml --to comparison
steps:
  image:
    input:
      prompt: "{prompt}"
    matrix:
      model: [z-image-turbo, nano-banana-2-lite-beta, nano-banana-2-beta]
      size: ["1:1", "16:9"]
