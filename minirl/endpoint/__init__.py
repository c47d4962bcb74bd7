"""An OpenAI-compatible endpoint on the generator, for agents that train and for `minirl serve`."""
