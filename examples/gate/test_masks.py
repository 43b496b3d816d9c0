from masks import make_mask

import maskspec

test_mask = maskspec.check_tests(make_mask, "causal_mask")
