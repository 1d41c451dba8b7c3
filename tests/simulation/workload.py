"""The random table and options of one simulated history."""

FALLBACK_MODEL = "qwen-image-3.0"


def score_file_size(file, generation):
    return file.stat().st_size


class Workload:
    """A plain manifest, or a pipeline with the steps `photo` and `edit`. Every prompt starts with its row's id."""

    def __init__(self, random, provider):
        self._random, self._is_morphic = random, provider == "morphic"
        self.is_pipeline = random.random() < 0.4
        self.max_attempts = random.choice([1, 1, 2])
        self.candidate_count = random.choice([1, 2]) if self.is_pipeline else 1
        self.has_fallback = not self._is_morphic and random.random() < 0.4
        self.select = random.choice(["all", "first", "manual", score_file_size])
        self._edit_count = 0
        self.rows = [self._build_row(f"r{n}") for n in range(random.randint(2, 4 if self.is_pipeline else 7))]

    def build_options(self):
        attempts = {
            "max_attempts": self.max_attempts,
            "fallback_models": [FALLBACK_MODEL] * self.has_fallback,
        }
        if not self.is_pipeline:
            return attempts
        photo = {"model": "image" if self._is_morphic else "z-image-turbo", "input": {"prompt": "{prompt}"}}
        edit = {
            "model": "image" if self._is_morphic else "nano-banana-2-lite-beta",
            "input": {"prompt": "{id} edit", "image_urls": "{steps.photo.file}"},
        }
        selection = {"candidates": self.candidate_count, "select": self.select}
        return {"pipeline": {"steps": {"photo": photo | selection | attempts, "edit": edit | attempts}}}

    def edit_row(self):
        index = self._random.randrange(len(self.rows))
        self._edit_count += 1
        self.rows[index] = self._build_row(self.rows[index]["id"])
        self._random.shuffle(self.rows)

    def count_expected_tasks(self, prompt):
        """Return how many tasks with this prompt and the same references one purchase of the table has."""
        return 1 if prompt.endswith(" edit") else 2 if "pair" in prompt else self.candidate_count

    def _build_row(self, row_id):
        random = self._random
        row = {"id": row_id, "prompt": f"{row_id} version {self._edit_count}"}
        if random.random() < 0.2:
            row["prompt"] += random.choice([" [moderate]", " [reject]", " [blank]", " [blank=1]"])
        if self.is_pipeline:
            return row
        if not self._is_morphic:
            return row | {"model": random.choice(["z-image-turbo"] * 3 + ["mj-v8.2"])}
        return row | {"prompt": f"{row['prompt']} pair", "n": 2} if random.random() < 0.3 else row
