"""The course around the lessons in notebooks/.

models, llama, slow, minigpipe, orders    what the lessons run
checks/                                   judges each exercise
lessons, exercises                        read a lesson; make the student's copy
launch, catch_up                          `pipeviz workshop`
demo, grading/, machine/, site/           `pipeviz demo`, `grade`, `check` and `site`
refresh                                   stores a lesson's outputs anew
"""
