"""The vocabulary. No phone is shared between words, so each word has a whole-word model."""

UNKNOWN_WORD = "[unk]"
DIGITS = {
    **{"zero": "z ih r ow", "one": "w ah n", "two": "t uw", "three": "th r iy", "four": "f ao r"},
    **{"five": "f ay v", "six": "s ih k s", "seven": "s eh v ax n", "eight": "ey t"},
    "nine": "n ay n",
}
SHORT_COMMANDS = {
    **{"yes": "y eh s", "no": "n ow", "up": "ah p", "down": "d aw n", "left": "l eh f t"},
    **{"right": "r ay t", "on": "aa n", "off": "ao f", "stop": "s t aa p", "go": "g ow"},
}
COMMANDS = {
    **{"forward": "f ao r w er d", "backward": "b ae k w er d", "start": "s t aa r t"},
    **{"pause": "p ao z", "play": "p l ey", "next": "n eh k s t", "previous": "p r iy v iy ax s"},
    **{"open": "ow p ax n", "close": "k l ow z", "help": "hh eh l p", "cancel": "k ae n s ax l"},
    **{"enter": "eh n t er", "select": "s ax l eh k t", "delete": "d ih l iy t", "turn": "t er n"},
    **{"repeat": "r ih p iy t", "volume": "v aa l y uw m", "music": "m y uw z ih k"},
    **{"faster": "f ae s t er", "slower": "s l ow er"},
}
PRONUNCIATIONS = DIGITS | SHORT_COMMANDS | COMMANDS
LEXICON = PRONUNCIATIONS | {UNKNOWN_WORD: "spn spn spn"}

PHONES = ["sil"]
"""Phone p scores its first frame with pdf 2p, and its other frames with pdf 2p + 1."""
WORD_PHONES: dict[str, range] = {}
for word, pronunciation in LEXICON.items():
    phone_names = [
        f"{phone}-{word.strip('[]')}{index}" for index, phone in enumerate(pronunciation.split(), 1)
    ]
    WORD_PHONES[word] = range(len(PHONES), len(PHONES) + len(phone_names))
    PHONES += phone_names
