from bytegate.labelled import written as written
