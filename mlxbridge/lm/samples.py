"""Token ids to convert and check a model with. Real text excites the outliers that random ids miss."""

import itertools

import numpy as np

from mlxbridge.lm.loading import LanguageModel

FOR_CONVERSION = """\
The river rises in the hills north of the town and reaches the sea some ninety miles later. For most of \
the year it is shallow enough to wade, but in March, when the snow melts, it can climb three metres in a \
single night. The first stone bridge was finished in 1742; it lost two of its five arches in the flood of \
1829 and was rebuilt the following summer. "We heard it before we saw it," one miller wrote to his sister.

Today a gauge beside the bridge reports the level every fifteen minutes, and a short program decides \
whether to sound the alarm:

def should_warn(levels, limit=2.5):
    return max(levels[-4:]) > limit

Why four readings? A single one may be wrong, since branches often strike the sensor. An hour of data \
gives the people who live on the lower streets enough time to move their cars and carry what they value \
upstairs.
"""

FOR_CHECKING = """\
Bread needs only four things: flour, water, salt and yeast. When flour is wetted, two of its proteins join \
to form gluten, a stretchy network that traps the gas which the yeast gives off. Kneading speeds this up, \
but time alone will do the same work, which is why a dough left overnight in a cold kitchen often makes a \
better loaf than one that was hurried.

To begin, weigh 500 grams of flour into a large bowl and add 350 grams of warm water. Stir until no dry \
patches remain, cover the bowl, and wait for half an hour. Then add the salt and the yeast. Every thirty \
minutes for the next two hours, lift one side of the dough and fold it over the other. It will become \
smoother each time, and by the end it should have nearly doubled in size.

Bakers disagree about almost everything else. Some insist on a stone floor for the oven, while others use \
an iron pot with a heavy lid, which holds in the steam and lets the crust stay soft while the loaf expands. \
My grandmother owned neither scales nor a thermometer. She judged the heat by holding her arm inside the \
oven and counting, and she knew that the bread was done when it sounded hollow. Asked for the recipe, she \
would only say that you add flour until it feels right, and that you will know it when it does.
"""


def sample_ids(model: LanguageModel, count: int, text: str = FOR_CONVERSION) -> list[int]:
    """`count` ids of `text`, repeated as needed. A model without a tokenizer gets seeded random ones."""
    if model.has_tokenizer or text not in (FOR_CONVERSION, FOR_CHECKING):
        ids = model.encode(text)
        if not ids:
            raise ValueError("the text is empty")
        return list(itertools.islice(itertools.cycle(ids), count))
    return np.random.default_rng(len(text)).integers(model.vocabulary, size=count).tolist()
