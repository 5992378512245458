"""The entry points. vLLM imports this before it has a platform, so it imports nothing of vLLM."""


def platform():
    return "plain_platform.PlainPlatform"


def install_operators():
    import plain_operators

    plain_operators.install()
