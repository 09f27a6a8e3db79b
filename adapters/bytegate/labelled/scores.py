from bytegate.labelled.evaluation import Score as Score
from bytegate.labelled.evaluation import check_precision as check_precision
