# The conformance checker and its tests start Python often. uv installs no bytecode, so without
# a cache every start would compile the frameworks again, which takes longer than the cases.
unexport PYTHONDONTWRITEBYTECODE
