"""From recorded files to minibatches."""
